"""A model that is scaled to its latency target, on GPUs of unequal speed and price."""

import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests

from e2e.clients.load import steady_load
from e2e.cluster.shell import wait_until
from e2e.harness.changes import harmless_env
from e2e.harness.fleet import SYSTEM, is_serving
from e2e.harness.routers import await_pods
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.api.names import GPU_CLASS_LABEL, GPU_PRICE_LABEL
from tests.chart import dashboard

CHEAP, DEAR = "l4-sm89", "rtx-4090-sm89"
OPTIONS = {"maxReplicas": 3, "targetLatencyMs": 3000, "scaleDownAfterSeconds": 6}


@pytest.fixture
def priced(lab):
    """One pod answers 8 requests a second on the cheap GPU, and 50 on the dear one."""
    lab.hardware(one=[gpus.l4().but(pass_milliseconds=125)], two=[gpus.rtx_4090().but(pass_milliseconds=20)])
    for node, price in {"one": 0.5, "two": 4}.items():
        lab.kubectl("label", "node", node, f"{GPU_PRICE_LABEL}={price}")
    yield lab
    lab.kubectl("label", "nodes", "--all", f"{GPU_PRICE_LABEL}-")


def serve(lab, **spec):
    lab.serve("model", tiny.times(2), autoscaling=OPTIONS, triton={"dynamicBatching": {"enabled": False}}, **spec)


def await_classes(lab, *classes):
    def serving():
        return Counter(is_serving(pod) and pod["metadata"]["labels"].get(GPU_CLASS_LABEL) for pod in lab.pods("model"))

    wait_until(f"pods on {classes}", lambda: serving() == Counter(classes))


@contextmanager
def open_loop(lab, rate):
    """Sends requests that do not wait for each other, and checks that all are answered."""
    stop, calls = threading.Event(), []
    with lab.address("model", "http") as address, ThreadPoolExecutor(200) as pool:
        url, began = f"http://{address}/v2/models/model/infer", time.monotonic()

        def send():
            while not stop.wait(began + len(calls) / rate - time.monotonic()):
                calls.append(pool.submit(requests.post, url, json=tiny.X_AS_JSON, timeout=60))

        sender = pool.submit(send)
        try:
            yield
        finally:
            stop.set()
            sender.result()
    assert {call.result().status_code for call in calls} == {200}


def test_a_model_grows_onto_a_dear_gpu_for_a_burst_and_returns_to_the_cheap_one(priced, monitor):
    lab = priced
    serve(lab)
    lab.wait("model", lambda status: status.engines == "2/2" and status.state == "Ready")
    await_classes(lab, CHEAP)

    with open_loop(lab, 14):
        await_classes(lab, DEAR)
        usage = lab.wait("model", lambda s: s.capacity.cost_per_hour == 4 and s.capacity.p99_ms).capacity
        assert 10 < usage.requests_per_second < min(18, usage.capacity_per_second)
        assert "x 8x4" in lab.cli("status", "model")
        wait_until("the dashboard's data", lambda: all(map(monitor.query, dashboard.queries("autoscaling"))), 30)
        plan = lab.cli("plan", "model", "--rate", "1", "--output", "json")
        assert json.loads(plan)["costPerHour"] == 0.5
    with open_loop(lab, 1):
        await_classes(lab, CHEAP)

    assert lab.model("model").metadata.generation == 1
    steps = [event["message"] for event in lab.events("model") if event["reason"] == "ScaledUp"]
    assert any(f"1 on {DEAR} at 4; capacity from" in step for step in steps), steps


@pytest.mark.long
def test_it_rolls_out_and_sleeps_and_shrinks_only_under_the_operators_eyes(priced):
    lab = priced
    serve(lab, sleepAfterSeconds=40)
    lab.wait("model", lambda status: status.engines == "2/2" and status.state == "Ready")
    with steady_load(lab, "model") as tallies:
        await_classes(lab, DEAR)
        old = lab.pods("model")
        lab.edit("model", env=harmless_env())
        wait_until("the rollout", lambda: old[0]["metadata"]["name"] not in lab.pod_names("model"))
        lab.wait_ready("model")
        await_classes(lab, DEAR)
        operator = ("-n", SYSTEM, "scale", "deployment/enginefleet-operator")
        lab.cluster.kubectl(*operator, "--replicas=0")
        wait_until("the operator to stop", lambda: not lab.system_pods("operator"))
    try:
        assert [failure for tally in tallies.values() for failure in tally.failures] == []
        time.sleep(2 * OPTIONS["scaleDownAfterSeconds"])
        await_classes(lab, DEAR)
    finally:
        lab.cluster.kubectl(*operator, "--replicas=2")
    await_pods(lab, "server", 0)
    assert lab.infer("model", tiny.X).tolist() == [[2, 4, 6, 8]]
    await_classes(lab, CHEAP)


@pytest.mark.long
def test_a_target_that_is_out_of_reach_alerts(priced, monitor):
    lab = priced
    serve(lab)
    lab.wait("model", lambda status: status.engines == "2/2" and status.state == "Ready")
    lab.edit("model", autoscaling={"targetLatencyMs": 5})
    assert DEAR in lab.wait_failure("model", "TooSlowForTarget").message
    await_classes(lab, DEAR)
    monitor.await_alert("LatencyTargetUnreachable", reason="TooSlowForTarget")


@pytest.mark.long
def test_a_pod_is_on_its_preferred_class_after_a_rollout_and_a_scale_down(lab):
    lab.hardware(one=[gpus.l4()], two=[gpus.rtx_4090()])
    lab.serve("model", tiny.times(2), acceleratorSelector={"preferredClasses": [CHEAP]})
    lab.wait("model", lambda status: status.engines == "2/2" and status.state == "Ready")
    await_classes(lab, CHEAP)
    with steady_load(lab, "model") as tallies:
        old = lab.pod_names("model")
        lab.edit("model", env=harmless_env())
        wait_until("the rollout", lambda: not old & lab.pod_names("model"))
        await_classes(lab, CHEAP)
        lab.edit("model", replicas=2)
        await_classes(lab, CHEAP, DEAR)
        lab.edit("model", replicas=1)
        await_classes(lab, CHEAP)
    assert [failure for tally in tallies.values() for failure in tally.failures] == []
