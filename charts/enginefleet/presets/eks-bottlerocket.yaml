# Amazon EKS with Bottlerocket's NVIDIA variant, which has the device plugin built in. See docs/install.md.
agent:
  # Put this label on the node group.
  nodeSelector:
    nvidia.com/gpu.present: "true"
  gpuAccess:
    # NVIDIA's runtime is containerd's default, so no RuntimeClass is needed.
    runtimeClassName: ""
    # Bottlerocket ignores NVIDIA_VISIBLE_DEVICES in any other container.
    privileged: true
  # Device IDs are indexes, unless settings.kubelet-device-plugins.nvidia.device-id-strategy is "uuid".
  reserveGpus: false
