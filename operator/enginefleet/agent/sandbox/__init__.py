"""Runs code that reads a tenant's model in an unprivileged subprocess without network access."""
