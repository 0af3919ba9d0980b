"""Accounts for the memory and the load of GPUs that several pods share."""
