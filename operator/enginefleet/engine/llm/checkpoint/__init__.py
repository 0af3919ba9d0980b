"""Reads a Hugging Face checkpoint: its files, its configuration and its size."""
