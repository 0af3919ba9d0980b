"""The CustomResourceDefinitions, derived from the pydantic models."""
