"""Build, verify, publish and launch with the real TensorRT and Triton. Runs in the builder image."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import urllib3

if not shutil.which("tritonserver"):
    pytest.skip("needs the builder image, which has TensorRT and Triton", allow_module_level=True)

from huggingface_hub import hf_hub_download
from tritonclient import grpc

from enginefleet.agent.cache.disk import Scratch
from enginefleet.agent.cache.published import PublishedRevisions, checksums
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.api.revision import Revision
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.metrics.criteria import Criteria
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_graph
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.task import ENGINE_DIRECTORY, MODEL_FILE, VERIFIED_FILE, Task, VerificationResult
from enginefleet.engine.triton.server import ServedModel, TritonError
from enginefleet.serving.launcher import LAUNCHER_FILE
from enginefleet.transfer.tree import file_digests
from tests.gpu.steps import run_step
from tests.onnx_models import OVERFLOWING_SAMPLES, encoder, overflowing, save

pytestmark = pytest.mark.skipif(not find_spec("tensorrt_bindings"), reason="this builder is for TensorRT-LLM")

ENDPOINTS = ("http", "grpc", "metrics")
SHORT = {"*": {"min": [1, 1], "opt": [4, 32], "max": [8, 128]}}
LONG = {"*": {"min": [1, 129], "opt": [1, 256], "max": [2, 256]}}


@pytest.fixture
def deliver(sandbox, workspace, runtime):
    """Builds and verifies the model in `source`, as the agent does."""
    for name in ("source", "engine", "verified"):
        (workspace / name).mkdir()

    def run(validation=None, **options) -> VerificationResult:
        engine = {"precision": "fp16", **options}
        revision = Revision(
            runtime_name="r",
            runtime=runtime,
            source_digest="",
            engine=engine,
            triton={"warmup": True},
            validation=validation or {},
        )
        task = Task(model="model", revision=revision, source=workspace / "source")
        run_step(sandbox, "enginefleet.engine.onnx.build", task, workspace / "engine")
        run_step(
            sandbox,
            "enginefleet.engine.onnx.verify",
            task.replace(engine=engine_files(workspace)),
            workspace / "verified",
        )
        return VerificationResult.model_validate_json((workspace / "verified" / VERIFIED_FILE).read_bytes())

    yield run
    print(sandbox.log.read_text())


def engine_files(workspace: Path) -> Path:
    return workspace / "engine" / ENGINE_DIRECTORY


def publish(workspace: Path, gpu, runtime, verified: VerificationResult) -> Path:
    files = engine_files(workspace), workspace / "source"
    manifest = EngineManifest(
        **dict.fromkeys(("revision", "driver_version", "owner", "source_key", "engine_key", "origin"), "r"),
        gpu_class=gpu.gpu_class,
        sm=gpu.sm,
        tensorrt_version=runtime.tensorrt_version,
        verified_gpus=[gpu.uuid],
        gpu_count=1,
        checksums=checksums(verified.repository, *map(file_digests, files)),
        build_seconds=0,
        verified_at=datetime.now(UTC),
        verified=verified,
    )
    PublishedRevisions(workspace / "revisions", Scratch(workspace / "scratch")).publish(manifest, *files, [])
    return workspace / "revisions/r" / LAUNCHER_FILE


@contextmanager
def launched(launcher: Path):
    """Runs the launcher as a pod with IPv6, if the machine has it. The cluster's scenarios cover IPv4."""
    host = "[::1]" if any(a.address == "::1" for a in psutil.net_if_addrs()["lo"]) else "127.0.0.1"
    with ExitStack() as stack:
        listeners = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in ENDPOINTS}
        ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
    command = [sys.executable, "-I", "-S", launcher, *(f"--{name}-port={port}" for name, port in ports.items())]
    with subprocess.Popen(command, env=os.environ | {"POD_IP": host.strip("[]")}) as pod:
        try:
            while pod.poll() is None:
                with suppress(OSError), socket.create_connection((host.strip("[]"), ports["grpc"])):
                    break
                time.sleep(0.2)
            patient = urllib3.Retry(8, backoff_factor=0.1)  # these two open a moment later
            for name, path in (("http", "v2/models/model/ready"), ("metrics", "metrics")):
                with urllib3.PoolManager(retries=patient, headers={"Connection": "close"}) as http:
                    assert http.request("GET", f"http://{host}:{ports[name]}/{path}").status == 200
            with grpc.InferenceServerClient(f"{host}:{ports['grpc']}") as client:
                yield client
        finally:
            pod.terminate()


@pytest.mark.parametrize("model", ["small", "minilm"])
def test_a_model_is_built_verified_and_served(model, deliver, workspace, gpu, runtime, monkeypatch):
    source = workspace / "source" / MODEL_FILE
    if model == "small":
        save(encoder(), source.parent)
    else:
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), source)

    verified = deliver(profiles=[SHORT, LONG])

    print(f"{model} on {gpu.product}, TensorRT {runtime.tensorrt_version}: {verified.measurements}")
    assert verified.interface.max_batch_size == 8
    names = [tensor.name for tensor in verified.interface.inputs]
    sampler = Sampler(read_graph(source), verified.interface.inputs, [])
    fitting, too_long = (sampler.at(dict.fromkeys(names, shape)) for shape in ([3, 17], [1, 257]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu.uuid)
    with launched(publish(workspace, gpu, runtime, verified)) as client:
        served = ServedModel(client, "model", verified.interface)
        with pytest.raises(TritonError, match="invalid shape"):
            served.infer(too_long)
        expected = OnnxRuntimeSession(source).run(fitting)
        for name, actual in served.infer(fitting).items():
            found = Criteria(0.01).measure(actual, expected[name])
            assert found.error > 0
            assert not found.fault("a new shape")


def test_an_overflow_in_fp16_is_stopped(deliver, workspace):
    save(overflowing(), workspace / "source")
    with pytest.raises(Failure) as raised:
        deliver(OVERFLOWING_SAMPLES, max_batch_size=4)
    assert raised.value.reason is Reason.ACCURACY_LOSS
