"""What every step of a plan shares: the model's pods, their problems, waits and the namespace's limits."""
