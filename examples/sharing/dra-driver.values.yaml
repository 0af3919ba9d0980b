# Helm values for NVIDIA's DRA driver. Use them with presets/dra-sharing.yaml.
# Consumable shares are alpha, and are marked for v0.5.0: v0.4.1 does not have them.
#
# Kubernetes needs the feature gate DRAConsumableCapacity. It is on by default from 1.36. On 1.34 and 1.35, turn it on
# as feature-gate.kubeadm.yaml does.
featureGates:
  ConsumableShares: true
# A claim that names no amount then takes all of a GPU's memory. With `unlimited` or a number it would count for none.
consumableShares: memory
# This confirms that no device plugin offers the same GPUs. The chart refuses to install without it.
gpuResourcesEnabledOverride: true
# Where the GPU Operator installs the driver, add this:
# nvidiaDriverRoot: /run/nvidia/driver
