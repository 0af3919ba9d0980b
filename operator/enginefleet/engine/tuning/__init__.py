"""The search for a GPU class's fastest setting. The agent's own process runs it, so nothing here reads a model."""
