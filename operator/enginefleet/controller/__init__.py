"""The operator: cache the cluster, decide in pure functions (`decide`, `manifests`), write the difference."""
