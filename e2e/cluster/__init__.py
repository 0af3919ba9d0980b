"""Real Kubernetes clusters with simulated GPUs. `provider.get_cluster` picks one that can run here."""
