"""Stand-ins for NVIDIA's driver, device plugin, DRA driver, TensorRT and Triton's TensorRT backend.

They lie below the libraries that the product calls. No TensorRT plan is ever executed.
The modules in `inside/` and `kubelet_plugins/` run in containers, where this package's name is `simulation`.
"""
