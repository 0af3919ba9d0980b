"""Reads credentials and endpoints from the tenant's Secret, and keeps them out of messages."""
