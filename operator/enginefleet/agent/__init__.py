"""The DaemonSet's process: find the node's GPUs, then build, verify and publish what the GpuNode assigns."""
