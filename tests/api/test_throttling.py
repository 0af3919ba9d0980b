"""The real API server's 429: a priority level of one seat, which a request that never ends has taken."""

import http.client
import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from e2e.cluster.shell import wait_until
from enginefleet.api.schema import Metadata
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.manager import Manager
from enginefleet.controller.metrics import Metrics
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import INFERENCE_MODEL
from tests.api.tenants import NAMESPACE, put, user
from tests.unit.controller.world import SETTINGS

_FLOW = "flowcontrol.apiserver.k8s.io/v1"
_RBAC = "rbac.authorization.k8s.io"


def model(name, namespace="throttled"):
    return INFERENCE_MODEL.manifest({"namespace": namespace, "name": name}, spec={"storageUri": "hf://a/b/c"})


@pytest.fixture(scope="module")
def admin(kubeconfig):
    return Kube(kubeconfig=str(kubeconfig))


@pytest.fixture(scope="module")
def limited(kubeconfig, admin):
    """The kubeconfig of a user who may do anything, but in namespace `throttled` only one thing at a time."""
    path, account = user(kubeconfig, "limited"), {"namespace": "default", "name": "limited"}
    level = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    everything = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["throttled"]}
    rule = {"subjects": [{"kind": "ServiceAccount", "serviceAccount": account}], "resourceRules": [everything]}
    flow = {"priorityLevelConfiguration": {"name": "limited"}, "matchingPrecedence": 100, "rules": [rule]}
    role = {"apiGroup": _RBAC, "kind": "ClusterRole", "name": "cluster-admin"}
    for version, kind, body in (
        (_FLOW, "PriorityLevelConfiguration", {"spec": {"type": "Limited", "limited": level}}),
        (_FLOW, "FlowSchema", {"spec": flow}),
        (f"{_RBAC}/v1", "ClusterRoleBinding", {"roleRef": role, "subjects": [account | {"kind": "ServiceAccount"}]}),
    ):
        put(admin, {"apiVersion": version, "kind": kind, "metadata": {"name": "limited"}, **body})
    for name in ("throttled", "unthrottled"):
        put(admin, NAMESPACE.manifest({"name": name}))
    flow_path = f"/apis/{_FLOW}/flowschemas/limited"
    wait_until("the flow schema", lambda: admin.document(flow_path).get("status", {}).get("conditions"))
    return path


@contextmanager
def seat_taken(kubeconfig):
    config, impatient = json.loads(kubeconfig.read_text()), Kube(kubeconfig=str(kubeconfig)).without_waiting()
    address = config["clusters"][0]["cluster"]["server"].removeprefix("https://")
    tls = ssl.create_default_context(cafile=kubeconfig.parent / "pki/ca.crt")
    headers = {"Authorization": f"Bearer {config['users'][0]['user']['token']}", "Content-Length": "2"}
    with closing(http.client.HTTPSConnection(address, context=tls)) as slow:

        def is_refused():
            slow.close()
            slow.request(
                "POST", INFERENCE_MODEL.path("throttled"), b"{", headers | {"Content-Type": "application/json"}
            )
            time.sleep(0.2)
            try:
                impatient.get(INFERENCE_MODEL, "throttled", "any")
            except ApiError as error:
                return error.status == 429 and error.retry_after >= 1
            return False

        wait_until("a 429", is_refused)
        yield


def test_every_verb_waits_and_is_sent_again(admin, limited, monkeypatch):
    kube, pauses, lifted = Kube(kubeconfig=str(limited)), {}, threading.Event()
    stored = Metadata.model_validate(admin.create(INFERENCE_MODEL, model("stored"))["metadata"])
    doomed = admin.create(INFERENCE_MODEL, model("doomed"))["metadata"]["uid"]
    calls = [
        lambda: kube.get(INFERENCE_MODEL, "throttled", "stored"),
        lambda: kube.create(INFERENCE_MODEL, model("created")),
        lambda: kube.apply(INFERENCE_MODEL, model("applied"), "test"),
        lambda: kube.merge(INFERENCE_MODEL, "throttled", "stored", {"spec": {"replicas": 5}}),
        lambda: kube.set_status(INFERENCE_MODEL, stored, {"engines": "1/2"}),
        lambda: kube.delete(INFERENCE_MODEL, "throttled", "doomed", doomed),
    ]

    def sleep(seconds):
        pauses[threading.get_ident()] = seconds
        lifted.wait()
        time.sleep(seconds / 100)

    monkeypatch.setattr("enginefleet.kube.client.time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    with ThreadPoolExecutor(len(calls)) as pool:
        try:
            with seat_taken(limited):
                running = [pool.submit(call) for call in calls]
                wait_until("each to be turned away", lambda: len(pauses) == len(calls), 20)
        finally:
            lifted.set()
        for call in running:
            call.result()
    assert min(pauses.values()) >= 1
    found = {raw["metadata"]["name"]: raw for raw in admin.list(INFERENCE_MODEL, "throttled")}
    assert sorted(found) == ["applied", "created", "stored"]
    assert found["stored"]["spec"]["replicas"] == 5
    assert found["stored"]["status"] == {"engines": "1/2"}


def test_a_throttled_model_holds_no_thread_and_is_not_written_without_the_lease(admin, limited):
    cache, stopping, leading = ClusterCache(SETTINGS), threading.Event(), threading.Event()
    metrics = Metrics(cache)
    manager = Manager(Kube(kubeconfig=str(limited)), cache, metrics, leading.is_set)
    manager._has_synced = True  # a list would show it the other tests' models
    for namespace in ("throttled", "unthrottled"):
        cache.observe(INFERENCE_MODEL, admin.create(INFERENCE_MODEL, model("operated", namespace)))

    def is_written(namespace):
        return "status" in admin.get(INFERENCE_MODEL, namespace, "operated")

    threading.Thread(target=manager.lead, args=(stopping,), daemon=True).start()
    try:
        with seat_taken(limited):
            leading.set()
            wait_until("the refusal, which a thread that slept would not have told", lambda: metrics.errors, 20)
            wait_until("the other model", lambda: is_written("unthrottled"), 20)
            leading.clear()
            wait_until("it to stand by", lambda: not metrics.is_leader)
        time.sleep(1.5)
        assert not is_written("throttled")
        leading.set()
        wait_until("the throttled model", lambda: is_written("throttled"), 60)
    finally:
        stopping.set()
        manager.stop(5)
