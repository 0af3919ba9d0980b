"""Manages the node's disk: cached sources and engines, and the revision directories that pods mount."""
