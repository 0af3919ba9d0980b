"""Writes the files that `make generate` derives from the code and the chart."""
