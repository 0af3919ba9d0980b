"""Discovers the node's GPUs and checks that the runtime can use them."""
