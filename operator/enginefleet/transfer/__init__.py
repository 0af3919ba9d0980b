"""Copies a directory of files between pods, and to and from the engine store."""
