"""Writes the QuantizeLinear and DequantizeLinear pairs of a recipe into a graph. `quantize` finds the recipes."""
