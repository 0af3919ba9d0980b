"""Servers for tests and the demo. Each is a context manager, and listens in its caller's namespace."""
