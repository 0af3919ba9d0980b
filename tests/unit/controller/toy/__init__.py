"""A cluster in memory, on a clock that the test turns: an API server, Kubernetes' controllers, and agents."""
