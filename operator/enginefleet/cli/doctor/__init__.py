"""What `enginefleet doctor` does: `gather` reads the cluster, and pure checks turn its state into findings."""
