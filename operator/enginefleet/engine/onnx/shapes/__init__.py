"""Infers each tensor's shape as a formula of the inputs' dynamic axes, and the constraints on those axes."""
