"""Whose fault a failed request was, as a pod of `trtllm-serve` tells its clients, its probes and Prometheus."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from e2e.cluster.shell import REPOSITORY, wait_until
from enginefleet.diagnosis import diagnose_text
from enginefleet.engine.llm.verification.openai_client import OpenAiGenerator
from enginefleet.engine.triton.repository import Launch
from enginefleet.engine.triton.server import TritonError, _free_port
from enginefleet.serving.command import openai_command
from enginefleet.serving.openai_metrics import serve_metrics

STICKY = "CUDA error: an illegal memory access was encountered"
FORMS = pytest.mark.parametrize(
    "form",
    [{"chat": chat, "stream": stream} for chat in (False, True) for stream in (False, True)],
    ids=["completion", "streamed completion", "chat", "streamed chat"],
)


class Pod:
    def __init__(self, directory: Path) -> None:
        self.port, self._fault, self.log = _free_port(), directory / "fault.json", directory / "log"
        self.url = f"http://127.0.0.1:{self.port}"
        self.fail()
        script = directory / "trtllm-serve"
        script.write_text("from tests.serving.faulty_openai_server import main\nmain()\n")
        script.chmod(0o755)
        path = os.pathsep.join([str(directory), str(Path(sys.executable).parent)])
        environment = os.environ | {"PATH": path, "PYTHONPATH": str(REPOSITORY), "FAULT": str(self._fault)}
        command = openai_command(Launch(protocol="openai").to_json(), "127.0.0.1", [f"--port={self.port}"])
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=log)

    def fail(self, **fault) -> None:
        self._fault.with_suffix(".new").write_text(json.dumps(fault))
        self._fault.with_suffix(".new").replace(self._fault)

    def ask(self, text="Hi there", *, chat=False, stream=False, role="user", **fields) -> requests.Response:
        asked = {"messages": [{"role": role, "content": text}]} if chat else {"prompt": text}
        body = {"model": "m", "max_tokens": 3, "stream": stream} | asked | fields
        return requests.post(f"{self.url}/v1/{'chat/' * chat}completions", json=body, timeout=10)

    def health(self) -> int | None:
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health", timeout=5).status_code

    def counts(self) -> Counter:
        as_prometheus = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}
        page = requests.get(f"{self.url}/prometheus/metrics", headers=as_prometheus, timeout=5).text
        families = {family.name: family.samples for family in text_string_to_metric_families(page)}
        assert "trtllm_request_success" in families
        return Counter({s.labels["outcome"]: s.value for s in families["enginefleet_openai_requests"]})


@contextmanager
def running(directory):
    pod = Pod(directory)
    try:
        wait_until("the server to listen", pod.health)
        yield pod
    finally:
        pod.process.kill()
        pod.process.wait()


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with running(tmp_path_factory.mktemp("pod")) as pod:
        yield pod


@pytest.fixture
def pod(started):
    started.fail()
    assert started.ask().ok
    return started


def test_the_metrics_port_repeats_the_servers_metrics_and_leads_nowhere_else(pod):
    with serve_metrics("127.0.0.1", 0, pod.port) as server, serve_metrics("127.0.0.1", 0, _free_port()) as orphan:
        url = f"http://127.0.0.1:{server.server_address[1]}"
        assert "enginefleet_openai_requests_total" in requests.get(f"{url}/metrics", timeout=5).text
        assert requests.get(f"{url}/v1/models", timeout=5).status_code == 404
        assert requests.post(f"{url}/v1/completions", timeout=5).status_code == 501
        assert requests.get(f"http://127.0.0.1:{orphan.server_address[1]}/metrics", timeout=5).status_code == 503
        server.shutdown()
        orphan.shutdown()


@FORMS
def test_an_answer_passes_unchanged(pod, form):
    before, reply = pod.counts(), pod.ask(**form)
    assert reply.status_code == 200
    assert reply.text.count(" word") == 3
    assert pod.counts() - before == {"success": 1}


@FORMS
def test_a_fault_of_the_gpu_is_a_500_though_smaller_requests_still_pass(pod, form):
    pod.fail(message="CUDA out of memory. Tried to allocate 2.00 GiB", from_tokens=2)
    before, reply = pod.counts(), pod.ask(**form)
    assert reply.status_code == 500
    assert reply.json()["code"] == 500
    assert reply.json()["type"] == "InternalServerError"
    assert reply.json()["message"].startswith("CUDA out of memory")
    assert pod.counts() - before == {"server_error": 1}
    assert pod.health() == 200


@FORMS
def test_a_clients_mistake_is_a_400(pod, form):
    before, reply = pod.counts(), pod.ask("word " * 60, **form)
    assert reply.status_code == 400
    assert "exceeds maximum input length" in reply.json()["message"]
    assert pod.counts() - before == {"client_error": 1}
    assert pod.health() == 200


@pytest.mark.parametrize("mistake", [{"chat": True, "role": STICKY}, {"text": STICKY, "misspelt": 1}])
def test_a_clients_own_words_in_a_refusal_are_no_fault_of_the_server(pod, mistake):
    reply = pod.ask(**mistake)
    assert reply.status_code == 400
    assert STICKY in reply.text
    assert pod.health() == 200


@pytest.mark.parametrize("chat", [False, True])
def test_a_stream_that_breaks_off_is_counted(pod, chat):
    pod.fail(message="NCCL error: unhandled system error", from_tokens=2, after_tokens=1)
    before = pod.counts()
    with suppress(requests.exceptions.ChunkedEncodingError):
        assert "NCCL error" in pod.ask(chat=chat, stream=True).text
    assert pod.counts() - before == {"server_error": 1}


def test_a_server_that_fails_every_request_in_any_words_is_unhealthy_until_it_answers_again(pod):
    pod.fail(message="'NoneType' object has no attribute 'logits'")
    assert pod.ask().status_code == 500
    assert pod.health() == 503
    pod.fail()
    wait_until("/health to pass", lambda: pod.health() == 200, 5)


def test_a_server_that_stays_broken_exits_with_the_cause(tmp_path):
    with running(tmp_path) as pod:
        pod.fail(message=STICKY)
        assert pod.ask().status_code == 500
        assert pod.process.wait(15) == 1
    assert diagnose_text(pod.log.read_text(), failed=True).reason == "IllegalMemoryAccess"


def test_verification_is_told_the_servers_own_words(pod):
    pod.fail(message=f"{STICKY}\nCompile with `TORCH_USE_CUDA_DSA`", from_tokens=2)
    with pytest.raises(TritonError, match=f"^the server answered 500: {STICKY}\n"):
        OpenAiGenerator(pod.port, "m").complete("Hi", 2)
