"""Stand-ins for NVIDIA's driver, device plugin, TensorRT and Triton's TensorRT backend.

They lie below the libraries that the product calls. No TensorRT plan is ever executed.
The modules in `inside/` run in containers, where this package's name is `simulation`.
"""
