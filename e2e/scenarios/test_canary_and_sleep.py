"""Two replicas on the cluster's two GPUs, behind the router."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from tritonclient.utils import InferenceServerException

from e2e.clients.load import steady_load
from e2e.cluster.shell import CommandError, wait_until
from e2e.disruptions import policies
from e2e.harness.changes import BAD_ENV
from e2e.harness.fleet import connect, is_ready
from e2e.harness.watches import keeps_serving, statuses
from e2e.models import tiny
from e2e.simulation import gpus

PROTOCOLS = ("http", "grpc")


def deploy(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    lab.serve("model", tiny.times(2), replicas=2, router={"replicas": 1})


def answers(lab, count, inputs=tiny.X, protocol="grpc"):
    """By the factor of the model that gave them, over one connection. None counts the errors."""
    factors = Counter()
    with lab.address("model", protocol) as address, connect(address, protocol, "model") as infer:
        for _ in range(count):
            try:
                factors[int(infer(inputs).as_numpy("y")[0, 0])] += 1
            except InferenceServerException:
                factors[None] += 1
    return factors


def has_canary(percent):
    return lambda status: status.state == "Canary" and status.canary.traffic_percent == percent


def await_sleep(lab):
    lab.wait("model", lambda status: status.state == "Sleeping")
    wait_until("the pods to go", lambda: not lab.kubectl("get", "pods", "-l=enginefleet.dev/role=server", "-o=name"))


def answer_of(lab, release=None):
    """Returns the factor of the model that answers, and the release that the answer names."""
    with lab.address("model", "http") as address:
        headers = {"enginefleet-release": release} if release else {}
        answer = requests.post(
            f"http://{address}/v2/models/model/infer", json=tiny.X_AS_JSON, headers=headers, timeout=30
        )
    return answer.json()["outputs"][0]["data"][0], answer.headers["enginefleet-release"]


def test_a_canary_past_the_limit_is_withdrawn_before_its_first_request(served):
    good, pods = served.model("model").spec.storage_uri, served.pod_names("model")
    with steady_load(served, "model") as tallies:
        wild = served.host(tiny.times(2 * 6324 / 0.35))
        served.edit("model", storageUri=wild, canaryTrafficPercent=50, rollout={"maxCanaryDifference": 0.6})
        failure = served.wait_failure("model", "CanaryDiffers")
    assert re.search(r"relative error 18100 in output 'y'.* in place of ", failure.message)
    assert "Run: both engines, through Triton" in failure.evidence
    assert served.model("model").status.condition("Stalled")
    assert "relative error 18100" in served.cli("explain", "model")
    assert [(set(tally.factors), tally.failures) for tally in tallies.values()] == [({2}, [])] * len(tallies)
    assert served.pod_names("model") == pods
    served.edit("model", storageUri=good, canaryTrafficPercent=None)


def test_a_canary_on_a_full_cluster_shows_its_difference_gets_its_share_and_is_promoted(served):
    with keeps_serving(served, "model", at_least=1), policies.competing_pod(served, "pending"):
        with statuses(served, "model") as seen:
            served.edit("model", storageUri=served.host(tiny.times(3)), canaryTrafficPercent=0)
            status = served.wait("model", has_canary(0))
        first = next(status.canary for status in seen if status.canary)
        assert (first.available_replicas, first.difference.relative_error) == (0, 0.5)
        assert answer_of(served, first.release) == (3, first.release)
        assert {answer_of(served) for _ in range(10)} == {(2, status.serving_release)}

        served.edit("model", canaryTrafficPercent=20)
        assert is_ready(served.wait("model", has_canary(20)))
        for protocol in PROTOCOLS:
            factors = answers(served, 200, protocol=protocol)
            assert factors.keys() == {2, 3}, factors
            assert 15 <= factors[3] <= 70, factors
        served.wait("model", lambda status: sum(row.requests for row in status.canary.releases) == 400, 40)
        old, new = json.loads(served.cli("status", "model", "--output=json"))["models"][0]["canary"]["releases"]
        assert old["requests"] > new["requests"] >= 30
        assert all(row["errors"] == 0 < row["p50Ms"] <= row["p99Ms"] for row in (old, new))
        print(table := served.cli("status", "model"))
        assert re.search(rf"{first.release} +canary +1 +20% +{new['requests']} +0 .* ms +0.5", table)

        served.edit("model", canaryTrafficPercent=0)
        served.wait("model", has_canary(0))
        wait_until("the canary to be out of traffic", lambda: answers(served, 50) == {2: 50}, 10)

        served.edit("model", canaryTrafficPercent=None, rollout={"maxCanaryDifference": None})
        served.wait("model", lambda status: status.state == "Ready")
    assert answers(served, 20) == {3: 20}


@pytest.mark.long
def test_a_canary_that_is_reverted_is_not_promoted_though_the_good_file_is_gone(served):
    good, (factor,) = served.model("model").spec.storage_uri, answers(served, 1)
    served.edit("model", storageUri=served.host(tiny.times(7)), canaryTrafficPercent=50)
    served.wait("model", has_canary(50))
    file = served.web.directory / urlsplit(good).path.lstrip("/")
    hidden = file.rename(file.with_suffix(".gone"))
    with keeps_serving(served, "model", at_least=1), statuses(served, "model") as seen:
        served.edit("model", storageUri=good, canaryTrafficPercent=None)
        served.wait("model", lambda status: status.state == "Ready")
    hidden.rename(file)
    assert len({status.serving_revision for status in seen}) == 1
    assert answers(served, 20) == {factor: 20}


def test_an_idle_model_sleeps_and_the_requests_that_wake_it_are_answered(served):
    (factor,), engines = answers(served, 1), served.engines("one")
    served.edit("model", sleepAfterSeconds=4)
    served.wait_ready("model")
    with statuses(served, "model") as seen:
        await_sleep(served)
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(served.cli, "infer", "model")
            woken = list(pool.map(lambda protocol: answers(served, 1, protocol=protocol), PROTOCOLS * 2))
    assert woken == [{factor: 1}] * 4
    assert re.search(r"got +y +FP32", asked.result())
    assert all(map(is_ready, seen))
    assert served.model("model").spec.replicas == 2
    assert {engine.digest for engine in served.engines("one")} >= {engine.digest for engine in engines[-1:]}
    served.edit("model", sleepAfterSeconds=None)


@pytest.mark.long
def test_a_wake_that_gets_no_gpu_is_refused_in_time_and_says_why(served):
    served.edit("model", sleepAfterSeconds=4, router={"wakeTimeoutSeconds": 5})
    await_sleep(served)
    with policies.competing_pod(served, "first"), policies.competing_pod(served, "second"):
        served.cluster.kubectl("wait", "-n=default", "--for=condition=Ready", "pod/first", "pod/second")
        for protocol, status in {"http": "503", "grpc": "UNAVAILABLE"}.items():
            with pytest.raises(InferenceServerException, match=status):
                served.infer("model", tiny.X, protocol=protocol)
        assert "Insufficient nvidia.com/gpu" in served.wait_failure("model", "WakeTimedOut").message
    served.edit("model", sleepAfterSeconds=None, router={"wakeTimeoutSeconds": None})


@pytest.mark.long
def test_a_canary_is_withdrawn_for_its_own_errors_and_never_for_a_clients(served):
    good = served.model("model").spec.storage_uri
    without_router = '-p={"spec":{"router":{"enabled":false},"canaryTrafficPercent":5}}'
    with pytest.raises(CommandError, match="needs the router"):
        served.kubectl("patch", "imodel/model", "--type=merge", without_router)
    served.edit("model", storageUri=served.host(tiny.failing_on(12345)), canaryTrafficPercent=50)
    served.wait("model", has_canary(50))
    for protocol in PROTOCOLS:
        for mistake in ({"z": tiny.X["x"]}, {"x": np.ones((9, 4), np.float32)}):
            assert answers(served, 30, mistake, protocol) == {None: 30}
    assert None not in answers(served, 50)
    assert served.model("model").status.state == "Canary"

    fatal = {"x": np.array([[1, 2, 3, 12345]], np.float32)}
    assert answers(served, 100, fatal)[None]
    served.wait_failure("model", "CanaryFailed")
    wait_until("the canary to be out of traffic", lambda: None not in answers(served, 50, fatal), 15)
    served.wait("model", lambda status: status.available_replicas == 2 and not status.history.roll)

    served.edit("model", storageUri=good, env=BAD_ENV, rollout={"progressDeadlineSeconds": 5})
    served.wait("model", lambda status: status.condition("Stalled") and not status.canary)
    served.wait_failure("model", "DriverNotVisible")
    assert None not in answers(served, 20)
    served.edit("model", env=None, canaryTrafficPercent=None, rollout={"progressDeadlineSeconds": None})


@pytest.mark.long
def test_a_canary_on_other_gpus_is_compared_with_the_serving_graph_on_the_cpu(served):
    def on(product):
        return {"acceleratorSelector": {"products": [product]}, "build": {"precision": "fp16"}}

    served.edit("model", storageUri=served.host(tiny.times(2)), **on("L4"))
    served.wait_ready("model")
    served.hardware(one=[gpus.l4(), gpus.l4()], two=[gpus.a100(), gpus.a100()])
    served.edit("model", storageUri=served.host(tiny.times(2.2)), canaryTrafficPercent=10, **on("A100"))
    difference = served.wait("model", has_canary(10)).canary.difference
    assert "the serving release's graph on the CPU" in difference.method
    assert difference.relative_error == pytest.approx(0.1, abs=0.002)
