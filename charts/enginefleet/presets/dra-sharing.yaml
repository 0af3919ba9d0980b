# All models get GPUs through DRA, and those with `sharing` claim only memory. Give this after the platform's preset.
# examples/sharing/ has the cluster's side. See docs/sharing.md.
serving:
  dra:
    enabled: true
  sharing:
    mechanism: dra
