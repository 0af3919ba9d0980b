# NVIDIA's GPU Operator with cdi.nriPluginEnabled=true. See docs/install.md.
# Install into the GPU Operator's namespace, or one in its toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
agent:
  gpuAccess:
    # The NRI plugin injects the GPUs, as it does for the GPU Operator's own DaemonSets.
    runtimeClassName: ""
    privileged: true
    podAnnotations:
      nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all
    env: []
