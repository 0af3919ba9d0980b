"""Estimates a decoder's parameters, KV cache and recurrent state from its configuration, layer by layer."""
