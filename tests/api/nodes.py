"""A Node to which the real API server relays port-forwards and requests for logs."""

from contextlib import contextmanager

from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import NODE
from tests.api.tenants import put
from tests.servers.kubelet import kubelet


@contextmanager
def node_with_kubelet(kubeconfig, name, listening, logs=None):
    with kubelet(listening, logs) as port:
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }
        kube = Kube(kubeconfig=str(kubeconfig))
        node = put(kube, NODE.manifest({"name": name}, status=status))
        yield
        kube.delete(NODE, "", name, node["metadata"]["uid"])
