# Amazon EKS with the AL2023 NVIDIA image and NVIDIA's device plugin. See docs/install.md.
agent:
  # The image sets this label from Kubernetes 1.35. Before that, put it on the node group.
  nodeSelector:
    nvidia.com/gpu.present: "true"
  gpuAccess:
    # NVIDIA's runtime is containerd's default, so no RuntimeClass is needed.
    runtimeClassName: ""
    privileged: true
