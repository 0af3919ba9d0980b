"""A fast and a slow GPU behind the real HAProxy."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from tritonclient.utils import InferenceServerException

from e2e.clients import overload
from e2e.clients.load import steady_load
from e2e.cluster.shell import wait_until
from e2e.harness.changes import harmless_env
from e2e.harness.fleet import SYSTEM, connect
from e2e.harness.routers import all_pods, await_pods, by_class, total
from e2e.models import tiny
from e2e.simulation import gpus
from tests.chart import dashboard

FAST, SLOW = "rtx-4090-sm89", "l4-sm89"
FATAL = 12345


def deploy(lab):
    lab.hardware(one=[gpus.rtx_4090().but(pass_milliseconds=10)], two=[gpus.l4().but(pass_milliseconds=80)])
    no_batches = {"dynamicBatching": {"enabled": False}}
    lab.serve("model", tiny.failing_on(FATAL), replicas=2, router={"queueTimeoutSeconds": 2}, triton=no_batches)


def settled_routers(lab):
    routers = await_pods(lab, "router", 2)
    wait_until(
        "the routers to know the classes", lambda: all(by_class(r, "pods") == {FAST: 1, SLOW: 1} for r in routers)
    )
    return routers


def assert_nothing_failed(tallies):
    for protocol, tally in tallies.items():
        assert tally.failures == [], protocol
        assert tally.factors.total() > 20, protocol


def test_one_channel_uses_both_gpus_by_their_speed_and_kept_alive_clients_live_through_a_rollout(served):
    routers = settled_routers(served)
    weights = by_class(routers[0], "weight")
    assert weights[FAST] > 2 * weights[SLOW]
    with served.address("model", "grpc") as address, connect(address, "grpc", "model") as infer:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(infer, [tiny.X] * 200))
        (counts,) = filter(None, (by_class(router, "requests_total") for router in routers))
        assert counts[FAST] > 2 * counts[SLOW] > 0
    with served.cluster.service(served.namespace, "model", 8002) as address:
        assert "nv_inference_count" in requests.get(f"http://{address}/metrics", timeout=10).text

    with steady_load(served, "model") as tallies:
        old = served.pods("model")
        served.edit("model", env=harmless_env())
        await_pods(served, "server", 2, but=old)
        served.wait_ready("model")
    assert_nothing_failed(tallies)
    assert {pod["metadata"]["uid"] for pod in all_pods(served, "router")} == {r["metadata"]["uid"] for r in routers}


def test_under_overload_the_pods_stay_busy_and_what_has_waited_too_long_is_refused(served):
    routers = settled_routers(served)
    with served.address("model", "http") as address:
        outcomes = asyncio.run(overload.over_http(address, rate=2000, seconds=0.5))
    assert {outcome.status for outcome in outcomes} == {"200", "503"}
    refused = [outcome for outcome in outcomes if outcome.status == "503"]
    assert min(outcome.ended - outcome.began for outcome in refused) > 1.9
    assert sum(total(router, "shed_requests_total") for router in routers) == len(refused)


@pytest.mark.long
def test_the_router_follows_pods_without_the_operator_and_is_watched_by_prometheus(served, monitor):
    routers = settled_routers(served)

    def unknown_requests():
        return sum(by_class(router, "requests_total").get("unknown", 0) for router in routers)

    operator = ("--namespace", SYSTEM, "deployment/enginefleet-operator")
    replicas = served.cluster.kubectl("get", *operator, "-o=jsonpath={.spec.replicas}")
    served.cluster.kubectl("scale", *operator, "--replicas=0")
    try:
        with steady_load(served, "model") as tallies:
            served.cluster.kubectl("wait", "-n", SYSTEM, "--for=delete", "pods", "-l=enginefleet.dev/role=operator")
            (slow,) = (pod for pod in served.pods("model") if pod["spec"]["nodeName"] == "two")
            served.kubectl("delete", "pod", slow["metadata"]["name"])
            before = unknown_requests()
            wait_until("requests to the new pod, which has no class label", lambda: unknown_requests() > before + 5)
        assert_nothing_failed(tallies)
    finally:
        served.cluster.kubectl("scale", *operator, f"--replicas={replicas}")
    settled_routers(served)

    unanswered = set(dashboard.queries("router"))

    def is_all_shown():
        with pytest.raises(InferenceServerException):
            served.infer("model", {"x": np.full((1, 4), FATAL, np.float32)})
        unanswered.difference_update([query for query in unanswered if monitor.query(query)])
        return not unanswered and monitor.firing("RouterServerErrors", model="model", namespace=served.namespace)

    wait_until("the dashboard's data and the alert", is_all_shown, 40)


@pytest.mark.long
def test_turning_the_router_off_and_on_loses_no_request(served):
    settled_routers(served)
    with steady_load(served, "model") as tallies:
        served.edit("model", router={"enabled": False})
        served.wait_ready("model")
        wait_until("the routers to go", lambda: not all_pods(served, "router"))
        leftovers = ("get", "deployments,services,pdb", "-l=enginefleet.dev/role=router", "-o=name")
        wait_until("the router's objects to go", lambda: not served.kubectl(*leftovers))

        served.edit("model", router={"enabled": True})
        served.wait_ready("model")
        settled_routers(served)
    assert_nothing_failed(tallies)
