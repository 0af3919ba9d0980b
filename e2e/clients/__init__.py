"""Clients that send requests to a model."""
