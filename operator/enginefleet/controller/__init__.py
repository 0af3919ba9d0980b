"""The operator. It caches the cluster, plans in pure functions (`decide`, `manifests`), and writes the difference."""
