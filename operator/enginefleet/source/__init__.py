"""Downloads a model with its tenant's credentials, within the administrator's policy."""
