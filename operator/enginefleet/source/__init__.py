"""The source pod's download: it fetches a model with the tenant's credentials, within the administrator's policy."""
