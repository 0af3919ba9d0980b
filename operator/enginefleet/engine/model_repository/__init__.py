"""The models of a Triton repository that a team brings. Their own code is read as files, and never run."""
