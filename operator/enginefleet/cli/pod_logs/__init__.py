"""What `enginefleet logs --serving` and `--router` do: they read pods' logs with a tenant's own rights."""
