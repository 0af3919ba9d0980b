"""Generates the files that a pod serves: a Triton model repository, or the directory for `trtllm-serve`."""
