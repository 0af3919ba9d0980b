"""Holds one module for each URI scheme that a model can be downloaded from."""
