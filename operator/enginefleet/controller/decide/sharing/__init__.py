"""Decides where the pods of a model that shares GPUs go, and when one moves to another."""
