"""End-to-end tests, and the cluster and simulated GPUs that they run on."""
