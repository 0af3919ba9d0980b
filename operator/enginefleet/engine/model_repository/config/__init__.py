"""Reads, checks and edits the config.pbtxt of one model."""
