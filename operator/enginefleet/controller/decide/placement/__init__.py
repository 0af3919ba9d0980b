"""Decides which nodes hold a release's engines."""
