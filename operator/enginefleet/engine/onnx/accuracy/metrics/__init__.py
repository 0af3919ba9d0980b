"""The numerical measures that compare an output tensor with the expected one, and their limits."""
