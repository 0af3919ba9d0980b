# Helm values for NVIDIA's device plugin, checked against v0.20.0. Use them with presets/time-slicing.yaml.
# A node keeps whole GPUs until it is drained and labelled:
#
#   kubectl label node NODE nvidia.com/device-plugin.config=time-sliced
#
# From v0.20.0, the plugin has a `sharedDevicesAllocationPolicy`. Leave it at `distributed`, by which the operator
# predicts a pod's GPU. Earlier releases, from v0.13.0, always distribute.
config:
  # Without a default, a chart with only one configuration would apply it to every node.
  default: whole
  map:
    whole: |
      version: v1
    time-sliced: |
      version: v1
      sharing:
        timeSlicing:
          # Slices are offered as nvidia.com/gpu.shared, so a pod that asks for a whole GPU never gets one.
          renameByDefault: true
          # A second slice would give a pod no more memory and no more time.
          failRequestsGreaterThanOne: true
          resources:
            # The most pods on one GPU. Leave some over for rollouts and builds.
            - {name: nvidia.com/gpu, replicas: 16}
