"""Triton on the build node: config.pbtxt, a local server, and the speed and GPU memory of what it serves."""
