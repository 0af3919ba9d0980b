# Models with `sharing` get a time slice from NVIDIA's device plugin. Give this after the platform's preset.
# examples/sharing/ has the cluster's side. See docs/sharing.md.
serving:
  sharing:
    mechanism: time-slicing
    # The name that the device plugin gives slices under `renameByDefault`.
    gpuResource: nvidia.com/gpu.shared
