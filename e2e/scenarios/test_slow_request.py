"""A planted slow request is found as the manual says: in the access log, in its trace, and in the pod's log."""

import json
import secrets
import subprocess

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from e2e.cluster.shell import CommandError, wait_until
from e2e.harness.fleet import CLI
from e2e.models import repositories
from e2e.simulation import gpus
from tests.servers.collector import Collector

SLOW_SECONDS = 1.5
FILES = {
    "nap/config.pbtxt": 'backend: "python" input { name: "x" data_type: TYPE_FP32 dims: 1 }'
    ' output { name: "y" data_type: TYPE_FP32 dims: 1 }',
    "nap/1/model.py": """
import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        (x,) = (triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        if x[0] < 0:
            raise ValueError("nobody sleeps backwards")
        time.sleep(float(x[0]))
        return [triton.InferenceResponse([triton.Tensor("y", x)])]
""",
}


def nap(lab, protocol, seconds):
    """Sends a request in a trace of its own, and returns the trace's ID."""
    library, trace = getattr(tritonclient, protocol), secrets.token_hex(16)
    with lab.address("nap", protocol) as address, library.InferenceServerClient(address) as client:
        lab.await_route(address)
        x = library.InferInput("x", [1], "FP32").set_data_from_numpy(np.array([seconds], np.float32))
        client.infer("nap", [x], headers={"traceparent": f"00-{trace}-{'1' * 16}-01"})
    return trace


def logged(lab, *flags):
    return json.loads(lab.cli("logs", "nap", *flags, "--output=json"))["lines"]


def test_a_slow_request_and_a_python_error_are_found(lab, tmp_path):
    lab.hardware(one=[gpus.l4()])
    with repositories.shelf(lab) as shelf, Collector(lab.cluster.host_address) as collector:
        tracing = {"endpoint": f"http://collector.test:{collector.port}", "sampleRate": 0}
        lab.apply("nap", **shelf.spec(FILES), router={"accessLog": True}, tracing=tracing)
        release = lab.wait_ready("nap").target_release
        (pod,) = lab.pod_names("nap")
        wait_until("the routers to take the Service", lambda: '"requestId": "' in lab.cli("infer", "nap", "-ojson"))

        planted = {}
        for protocol in ("http", "grpc"):
            traces = {seconds: nap(lab, protocol, seconds) for seconds in (0, 0, SLOW_SECONDS, 0)}
            planted[protocol] = traces[SLOW_SECONDS]
        answered = json.loads(lab.cli("infer", "nap", f"--release={release}", "--output=json"))
        assert answered["release"] == release

        requests = [line["request"] for line in logged(lab, "--router") if "request" in line]
        assert answered["requestId"] in {request["id"] for request in requests}
        slowest = sorted(requests, key=lambda request: -request["totalMs"])[:2]
        assert {request["traceId"] for request in slowest} == set(planted.values())
        for request in slowest:
            assert (request["release"], request["pod"]) == (release, pod)
            assert request["queueMs"] < 1000 * SLOW_SECONDS <= request["podMs"]

        def computed(traces):
            return [span for span in collector.spans if span.name == "compute" and span.trace_id in traces]

        wait_until("the slow request's trace", lambda: computed({planted["http"]}), 20)
        (span,) = computed({planted["http"]})
        assert span.seconds >= SLOW_SECONDS
        where = [span.attributes[key] for key in ("service.name", "service.version", "k8s.pod.name")]
        assert where == ["nap", release, pod]

        # Triton misreads some gRPC calls' traceparent, so no single call is sure of its trace.
        over_grpc = {nap(lab, "grpc", 0) for _ in range(10)}
        wait_until("a gRPC call's trace", lambda: computed(over_grpc), 20)

    with pytest.raises(InferenceServerException):
        nap(lab, "grpc", -1)
    wait_until("the error", lambda: "ValueError: nobody sleeps backwards" in lab.cli("logs", "nap", "--serving"), 10)
    with pytest.raises(CommandError, match=f"answered 404: .*{release}"):
        lab.cli("infer", "nap", "--release=0123456789")

    # The error outlives its container, and a reader that follows the log goes on with the next one.
    where = (f"--kubeconfig={lab.cluster.kubeconfig}", f"--namespace={lab.namespace}")
    command = [CLI, "logs", "nap", "--serving", "--follow", *where]
    with (followed := tmp_path / "followed").open("w") as file, subprocess.Popen(command, stdout=file) as following:
        try:
            wait_until("the log so far", lambda: "sleeps backwards" in followed.read_text(), 20)
            lab.kubectl("exec", pod, "--", "sh", "-c", "kill -TERM 1")
            wait_until("the next container", lambda: followed.read_text().count("Started HTTPService") == 2, 60)
        finally:
            following.terminate()
    assert followed.read_text().count("sleeps backwards") == 1
    lines = logged(lab, "--serving", f"--release={release}")
    assert [line["previous"] for line in lines if "sleeps backwards" in line["text"]] == [True]
