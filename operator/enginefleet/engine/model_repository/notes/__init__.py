"""The warnings of `validate` about files and shapes that behave differently in a pod than on the user's Triton."""
