"""The real Triton, started with a pod's flags and variables, sends traces and does not depend on its collector."""

import os
import re
import socket
import time
from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

from e2e.cluster.shell import wait_until
from enginefleet.api.spec.tracing import Tracing
from enginefleet.controller.manifests.serving import pod_template
from enginefleet.engine.triton.repository import Launch
from enginefleet.serving.command import triton_command
from tests.router.tritons import Triton
from tests.servers.authority import PrivateAuthority
from tests.servers.collector import Collector
from tests.serving.test_closed_apis import _CONFIG, _MODEL
from tests.unit.controller.world import alike, serving

ADDRESS = f"127.78.{os.getpid() % 250}.1"
PAYLOAD = 7654321.5
FIELDS = {"metadata.name": "the-pod", "spec.nodeName": "the-node"}


@pytest.fixture(scope="module")
def model():
    return serving(alike(1), ["n000"]).model


@pytest.fixture
def pod(model, tmp_path, monkeypatch):
    """Runs Triton as the kubelet and the launcher would, and stops it as they would."""
    (tmp_path / "repository/m/1").mkdir(parents=True)
    (tmp_path / "repository/m/config.pbtxt").write_text(_CONFIG)
    (tmp_path / "repository/m/1/model.py").write_text(_MODEL)

    @contextmanager
    def running(**tracing):
        release = model.status.history.deployed.replace(tracing=Tracing(**tracing))
        (container,) = pod_template(model, release)["spec"]["containers"]
        for entry in container["env"]:
            monkeypatch.setenv(
                entry["name"], entry.get("value") or FIELDS.get(entry["valueFrom"]["fieldRef"]["fieldPath"], "")
            )
        flags = [re.sub(r"\$\((\w+)\)", lambda name: os.environ[name[1]], flag) for flag in container["args"]]
        triton = Triton(tmp_path / "repository", ADDRESS, {}, triton_command(Launch().to_json(), [], flags)[2:])
        try:
            wait_until("Triton to load", triton.has_loaded)
            yield release
            assert triton.terminate() == 0
        finally:
            triton.stop()

    return running


def call(times=1, protocol=http, **headers):
    with protocol.InferenceServerClient(f"{ADDRESS}:{8000 if protocol is http else 8001}") as client:
        x = protocol.InferInput("x", [1, 1], "FP32").set_data_from_numpy(np.full((1, 1), PAYLOAD, np.float32))
        for _ in range(times):
            assert client.infer("m", [x], headers=headers).as_numpy("x2").tolist() == [[2 * PAYLOAD]]


def requests_in(collector):
    return [span for span in collector.spans if span.name == "InferRequest"]


def test_the_asked_share_is_traced_and_says_where_it_ran_but_not_what_was_sent(pod, model):
    with Collector() as collector, pod(endpoint=collector.url, sample_rate=0.25) as release:
        call(20)
        with http.InferenceServerClient(f"{ADDRESS}:8000") as client, pytest.raises(InferenceServerException):
            client.update_trace_settings("m", {"trace_level": ["TENSORS"]})
    assert len(requests_in(collector)) == 5
    where = {
        "service.name": model.name,
        "service.version": release.name,
        "k8s.namespace.name": model.namespace,
        "k8s.pod.name": "the-pod",
        "k8s.node.name": "the-node",
    }
    assert all(where.items() <= span.attributes.items() for span in collector.spans)
    assert not any(str(PAYLOAD)[:7].encode() in request.body for request in collector.requests)


def test_at_zero_only_a_callers_trace_goes_on_also_over_tls_and_with_credentials(pod, monkeypatch):
    authority = PrivateAuthority("127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE_STRING", authority.pem)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer abc")
    with Collector(tls=authority) as collector, pod(endpoint=f"{collector.url}/v1/traces/", sample_rate=0):
        call(5)
        call(traceparent=f"00-{'a' * 32}-{'1' * 16}-01")
        for _ in range(10):  # Triton misreads some gRPC calls' traceparent
            call(protocol=grpc, traceparent=f"00-{'b' * 32}-{'2' * 16}-01")
        call(traceparent=f"00-{'c' * 32}-{'3' * 16}-00")  # Triton ignores that the caller does not sample it
    parents = {span.trace_id[0]: span.parent_id[0] for span in requests_in(collector)}
    assert parents == {"a": "1", "b": "2", "c": "3"}
    assert {request.headers["Authorization"] for request in collector.requests} == {"Bearer abc"}


def test_a_collector_that_never_answers_costs_no_request_and_lets_the_pod_stop(pod):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with pod(endpoint=f"127.0.0.1:{silent.getsockname()[1]}", sample_rate=1):
            call(1000)  # more spans than Triton's queue holds
            stopped_at = time.monotonic()
        assert time.monotonic() - stopped_at < 20
        silent.settimeout(0)
        with silent.accept()[0] as first:
            assert first.recv(100).startswith(b"POST /v1/traces ")
