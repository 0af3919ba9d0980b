# NVIDIA's GPU Operator as it installs by default. These are the chart's defaults too. See docs/install.md.
agent:
  nodeSelector:
    nvidia.com/gpu.present: "true"
  # With CDI on, `nvidia` is not the default runtime, so the agent has to name it.
  gpuAccess:
    runtimeClassName: nvidia
    privileged: true
    env:
      - {name: NVIDIA_VISIBLE_DEVICES, value: all}
      - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
  reserveGpus: true
