"""The API server answers the operator's selectors as the toy cluster does."""

import time

from e2e.cluster.shell import wait_until
from enginefleet.controller.lookups import PodsNominatedFor
from enginefleet.controller.reconcile.resolver import LookupResolver
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import POD


def test_only_the_pending_pods_that_are_nominated_for_the_node_are_found(kubeconfig):
    kube, nodes = Kube(kubeconfig=str(kubeconfig)), {"waits-here": "here", "waits-there": "there", "only-waits": None}
    uids = {}
    try:
        for name, node in nodes.items():
            spec = {"containers": [{"name": "main", "image": "main"}]}
            created = kube.create(POD, POD.manifest({"namespace": "default", "name": name}, spec=spec))
            uids[name] = created["metadata"]["uid"]
            kube.merge(POD, "default", name, {"status": {"nominatedNodeName": node}}, "/status")
        lookups = LookupResolver(kube, time.time)
        wait_until("the API server's cache", lambda: lookups.resolve(PodsNominatedFor("there")), 10)
        assert [pod.name for pod in lookups.resolve(PodsNominatedFor("here"))] == ["waits-here"]
    finally:
        for name, uid in uids.items():
            kube.delete(POD, "default", name, uid)
