"""The edge to the Kubernetes API. Nothing else imports its client."""
