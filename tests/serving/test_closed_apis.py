"""What a caller may ask of a server that was started by our command: the real Triton, and the real uvicorn."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import requests
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

from e2e.cluster.shell import wait_until
from enginefleet.diagnosis import Failure
from enginefleet.engine.llm.verification.openai_client import OpenAiGenerator
from enginefleet.engine.triton.repository import Launch
from enginefleet.engine.triton.server import _free_port
from enginefleet.serving.command import openai_command, triton_command
from tests.router.tritons import Triton

_CONFIG = """backend: "python" max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "x2" data_type: TYPE_FP32 dims: 1 }"""
_MODEL = """import triton_python_backend_utils as triton
class TritonPythonModel:
    def execute(self, requests):
        doubled = (2 * triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("x2", x2)]) for x2 in doubled]
"""
_CONTROLS = {
    "update_log_settings": [{"log_error": False}],
    "get_log_settings": [],
    "update_trace_settings": ["m", {"trace_rate": "1"}],
    "get_trace_settings": [],
    "get_system_shared_memory_status": [],
    "register_system_shared_memory": ["region", "/region", 8],
    "unregister_system_shared_memory": [],
    "get_cuda_shared_memory_status": [],
    "register_cuda_shared_memory": ["region", b"AAAA", 0, 8],
    "unregister_cuda_shared_memory": [],
    "get_model_repository_index": [],
    "load_model": ["m"],
    "unload_model": ["m"],
}
# It answers every path, as a later release of the real one might.
_OPENAI_SERVER = f"""#!{sys.executable}
import asyncio, sys, uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
flags = dict(flag.split("=") for flag in sys.argv[1:])
route = Route("/{{path:path}}", lambda _: JSONResponse([__name__, sys.argv[0]]), methods=["GET", "POST"])
config = uvicorn.Config(Starlette(routes=[route]), host=flags["--host"], port=int(flags["--port"]), lifespan="on")
asyncio.run(uvicorn.Server(config).serve())
"""


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    (repository / "m/1").mkdir(parents=True)
    (repository / "m/config.pbtxt").write_text(_CONFIG)
    (repository / "m/1/model.py").write_text(_MODEL)
    flags = triton_command(Launch().to_json(), [], [])[2:]
    server = Triton(repository, f"127.77.{os.getpid() % 250}.1", {}, flags)
    try:
        wait_until("Triton to load", server.has_loaded)
        yield server.address
    finally:
        server.stop()


@pytest.mark.parametrize(("protocol", "port"), [(http, 8000), (grpc, 8001)], ids=["http", "grpc"])
def test_triton_opens_only_inference_metadata_statistics_and_health(triton, protocol, port):
    with protocol.InferenceServerClient(f"{triton}:{port}") as client:
        for call, arguments in _CONTROLS.items():
            with pytest.raises(InferenceServerException, match="restricted, expecting header"):
                getattr(client, call)(*arguments)
        guesses = dict.fromkeys(("closed-by-enginefleet", "triton-grpc-protocol-closed-by-enginefleet"), "")
        with pytest.raises(InferenceServerException, match="restricted"):
            client.get_log_settings(headers=guesses)

        assert all([client.is_server_live(), client.is_server_ready(), client.is_model_ready("m")])
        assert all([client.get_server_metadata(), client.get_model_metadata("m"), client.get_model_config("m")])
        x = protocol.InferInput("x", [1, 1], "FP32").set_data_from_numpy(np.full((1, 1), 3, np.float32))
        assert client.infer("m", [x]).as_numpy("x2").tolist() == [[6]]
        assert "inference_count" in str(client.get_inference_statistics("m"))


@pytest.fixture
def openai_server(tmp_path):
    def start(command) -> str:
        path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.defpath])
        started.append(subprocess.Popen(command, env=os.environ | {"PATH": path}))

        def answers():
            with suppress(requests.ConnectionError):
                return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok

        wait_until("the server to listen", answers)
        return f"http://127.0.0.1:{port}"

    started, port = [], _free_port()
    (tmp_path / "trtllm-serve").write_text(_OPENAI_SERVER)
    (tmp_path / "trtllm-serve").chmod(0o755)
    yield start, port
    for server in started:
        server.kill()
        server.wait()


def test_the_openai_server_opens_only_inference_metadata_statistics_and_health(openai_server, tmp_path):
    start, port = openai_server
    url = start(openai_command(Launch(protocol="openai").to_json(), "127.0.0.1", [f"--port={port}"]))
    closed = ["release_memory", "resume_memory", "update_weights", "steady_clock_offset", "kv_cache_events", "docs"]
    closed += ["server_info", "v1/kv_cache_hints", "update%5Fweights", "health%2F..%2Fupdate_weights", "health%0A"]
    assert {requests.post(f"{url}/{path}", timeout=5).status_code for path in closed} == {403}
    for path in ("v1/completions", "v1/chat/completions", "v1/responses", "v1/models", "prometheus/metrics?a=b"):
        assert requests.post(f"{url}/{path}", timeout=5).json() == ["__main__", str(tmp_path / "trtllm-serve")]
    OpenAiGenerator(port, "m").check_closed()


def test_an_openai_server_that_stays_open_fails_verification(openai_server):
    start, port = openai_server
    start(["trtllm-serve", "--host=127.0.0.1", f"--port={port}"])
    with pytest.raises(Failure, match=r"RuntimeBroken: .* /update_weights answers 200"):
        OpenAiGenerator(port, "m").check_closed()
