# Turns consumable capacity on in Kubernetes 1.34 and 1.35, where it is alpha. Merge it into your kubeadm configuration.
# From 1.36, it is on by default.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  extraArgs:
    - {name: feature-gates, value: DRAConsumableCapacity=true}
controllerManager:
  extraArgs:
    - {name: feature-gates, value: DRAConsumableCapacity=true}
scheduler:
  extraArgs:
    - {name: feature-gates, value: DRAConsumableCapacity=true}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates:
  DRAConsumableCapacity: true
