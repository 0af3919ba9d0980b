"""Reads OCI registries: image references, logins, manifests and layers."""
