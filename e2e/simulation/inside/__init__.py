"""The stand-ins that run in containers."""
