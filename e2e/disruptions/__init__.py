"""What a cluster does to a model: faults, policies and admission webhooks."""
