"""What `enginefleet explain` does: works out why a model or a node is not serving, and prints the report."""
