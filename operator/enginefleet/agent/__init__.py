"""The node agent: it discovers the node's GPUs, then builds, verifies and publishes what its GpuNode assigns."""
