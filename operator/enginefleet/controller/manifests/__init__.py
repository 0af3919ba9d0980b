"""Builds the Kubernetes objects that the operator owns. Nothing here reads or writes the cluster."""
