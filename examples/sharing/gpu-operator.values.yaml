# Helm values for NVIDIA's GPU Operator, checked against v26.7.0. Use them with presets/time-slicing.yaml.
# device-plugin.values.yaml explains the settings. A node keeps whole GPUs until it is drained and labelled:
#
#   kubectl label node NODE nvidia.com/device-plugin.config=time-sliced
devicePlugin:
  config:
    create: true
    name: device-plugin-config
    # A node without the label then gets an empty configuration.
    default: ""
    data:
      time-sliced: |
        version: v1
        sharing:
          timeSlicing:
            renameByDefault: true
            failRequestsGreaterThanOne: true
            resources:
              - {name: nvidia.com/gpu, replicas: 16}
