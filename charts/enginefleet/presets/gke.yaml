# GKE Standard with Google's driver installer and device plugin. See docs/install.md.
# On GKE, system:authenticated is anyone with a Google account, and a cluster may forbid bindings to it.
# Name your users' groups here, so that they can read their builds' logs.
tenantLogs:
  groups: []
agent:
  # The label's value is the GPU's name, so only affinity can match it.
  nodeSelector:
    nvidia.com/gpu.present: null
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: cloud.google.com/gke-accelerator, operator: Exists}
  # No NVIDIA runtime injects anything: privilege gives the devices, and the host gives the driver's libraries.
  gpuAccess:
    runtimeClassName: ""
    privileged: true
    # NVIDIA's images have /usr/local/nvidia/lib64 in their LD_LIBRARY_PATH, beside directories that TensorRT needs.
    env: []
    volumes:
      - name: nvidia-driver
        hostPath: {path: /home/kubernetes/bin/nvidia, type: Directory}
      # A container gets only the devices that exist at its start. This holds it back until the driver is loaded.
      - name: nvidia-uvm
        hostPath: {path: /dev/nvidia-uvm, type: CharDevice}
    volumeMounts:
      - {name: nvidia-driver, mountPath: /usr/local/nvidia, readOnly: true}
      - {name: nvidia-uvm, mountPath: /dev/nvidia-uvm}
  # Device IDs are names such as nvidia0, not UUIDs.
  reserveGpus: false
