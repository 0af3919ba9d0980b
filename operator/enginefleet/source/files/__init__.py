"""Writes downloads to disk, with size limits, retries and resumption."""
