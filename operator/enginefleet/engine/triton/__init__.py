"""Triton on the build node: config.pbtxt, a local server, and the timing and GPU memory of what it serves."""
