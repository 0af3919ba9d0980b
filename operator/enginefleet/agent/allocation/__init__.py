"""Decides which GPUs a job may use beside the node's pods, and reserves and locks them."""
