"""Decides which nodes hold a release's engines, and what each of them is told to do."""
