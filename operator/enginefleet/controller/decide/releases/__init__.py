"""Lists a model's releases, and keeps the way back to them open."""
