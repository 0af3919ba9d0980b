"""The accuracy gate, which compares an engine's outputs with those of the original graph."""
