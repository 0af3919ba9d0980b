"""The inputs that a graph is run on: the user's samples, or generated ones that resemble real data."""
