"""Gets cloud credentials from a key in the Secret, or else from the pod's workload identity."""
