"""Picks the cluster provider that can run on this machine."""

from e2e.cluster.base import Cluster
from e2e.cluster.kind import KindCluster
from e2e.cluster.namespaces import NamespaceCluster

_PROVIDERS: dict[str, type[Cluster]] = {"kind": KindCluster, "the Docker-free cluster": NamespaceCluster}


class NoProviderError(Exception):
    """No cluster can run here. The text says what each provider lacks."""


def get_cluster(name: str) -> Cluster:
    """The cluster of this name, whether or not it is running."""
    reasons = []
    for title, provider in _PROVIDERS.items():
        if not (missing := provider.missing()):
            return provider(name)
        reasons.append(f"{title} needs {', '.join(missing)}")
    raise NoProviderError(f"no cluster can run here: {'; '.join(reasons)}")
