"""Turns a Hugging Face checkpoint into a verified TensorRT-LLM server.

`fetch` runs in the source pod. `build` and `verify` are the steps that a node's agent runs as subprocesses.
"""
