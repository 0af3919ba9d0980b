"""Fetch, build, verify and launch the examples with the real TensorRT-LLM. docs/llm.md says how to run this."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from enginefleet.engine.llm import image

if not (shutil.which("tritonserver") and image.installed("tensorrt_llm")):
    pytest.skip("needs a builder image made from NVIDIA's TensorRT-LLM image", allow_module_level=True)

import numpy as np
import yaml
from tritonclient import grpc
from tritonclient.utils import np_to_triton_dtype

from enginefleet.agent.gpus.inventory import GpuDiscovery
from enginefleet.api.gpunode import Gpu
from enginefleet.api.model import ModelSpec
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.source.fetch import FetchRequest
from enginefleet.engine.task import VERIFIED_FILE, Task, VerificationResult
from enginefleet.engine.tensorrt.bindings import llm_tensorrt_version
from enginefleet.formats import FORMATS
from enginefleet.source.fetch import fetch
from tests.gpu.steps import run_step
from tests.gpu.test_pipeline import engine_files, launched, publish

EXAMPLES = Path(__file__).parents[2] / "examples"
FORMAT = FORMATS["tensorrt-llm"]
# How CLIP normalises red, green and blue.
CLIP_MEAN, CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

pytestmark = pytest.mark.timeout(3 * 3600)  # a download of 14 GB, and an hour for each child


@pytest.fixture(scope="module")
def llm_runtime() -> Runtime:
    versions = {"tensorrt_llm_version": image.installed("tensorrt_llm"), "tensorrt_version": llm_tensorrt_version()}
    return Runtime(triton_image="local", **versions)


@pytest.fixture(scope="module")
def gpu(llm_runtime) -> Gpu:
    """The GPU with the most memory, since LLaVA needs it."""
    inventory = GpuDiscovery(llm_runtime).inventory(0)
    if not (usable := [gpu for gpu in inventory.gpus if not gpu.problem]):
        problems = [*inventory.problems, *(gpu.problem for gpu in inventory.gpus)]
        pytest.skip(f"needs a usable GPU: {'; '.join(map(str, problems))}")
    return max(usable, key=lambda gpu: gpu.memory_mib)


@pytest.fixture
def deliver(sandbox, workspace, gpu, llm_runtime, monkeypatch):
    """Takes an example as far as the source pod and the agent do, and returns its spec and its launcher."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu.uuid)
    for name in ("source", "engine", "verified"):
        (workspace / name).mkdir()

    def run(example: str) -> tuple[ModelSpec, Path]:
        spec = ModelSpec.model_validate(yaml.safe_load((EXAMPLES / f"{example}.yaml").read_text())["spec"])
        source, name = workspace / "source", spec.model_format.name
        fetched = fetch(FetchRequest(uri=spec.storage_uri, format=name, directory=str(source)))
        FORMAT.check_spec(spec, fetched)
        revision = Revision(
            runtime_name=spec.runtime,
            runtime=llm_runtime,
            source_digest=fetched.digest,
            format=name,
            checkpoint=fetched.checkpoint,
            engine=spec.build.engine_options(),
        )
        if problem := FORMAT.why_not_gpu(revision, gpu):
            pytest.skip(f"examples/{example}.yaml does not run on this GPU: {problem}")
        task = Task(model="model", revision=revision, source=source)
        child = replace(sandbox, timeout_seconds=spec.build.timeout_seconds)
        run_step(child, FORMAT.build_step, task, workspace / "engine")
        run_step(child, FORMAT.verify_step, task.replace(engine=engine_files(workspace)), workspace / "verified")
        verified = VerificationResult.model_validate_json((workspace / "verified" / VERIFIED_FILE).read_bytes())
        print(f"{example} on {gpu.product}, TensorRT-LLM {llm_runtime.tensorrt_llm_version}: {verified.measurements}")
        log = sandbox.log.read_text(errors="replace")
        assert f"Answered a prompt of {spec.build.llm.max_input_len} tokens" in log
        assert f"Answered at batch {spec.build.llm.max_batch_size}" in log
        return spec, publish(workspace, gpu, llm_runtime, verified)

    yield run
    if sandbox.log.exists():
        print(sandbox.log.read_text(errors="replace"))


def generate(client: grpc.InferenceServerClient, prompt: str, **more: np.ndarray) -> str:
    arrays = {"text_input": np.array([prompt], object), "max_tokens": np.array([16], np.int32), **more}
    request = [
        grpc.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    return client.infer("model", request).as_numpy("text_output").item().decode()


def picture(colour: str) -> np.ndarray:
    pixel = (np.array([colour == name for name in ("red", "green", "blue")], float) - CLIP_MEAN) / CLIP_DEVIATION
    return np.tile(pixel.reshape(1, 3, 1, 1), (1, 1, 336, 336)).astype(np.float16)


def test_smollm_answers_a_question(deliver):
    _, launcher = deliver("smollm")
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    with launched(launcher) as client:
        answer = generate(client, prompt, exclude_input_in_output=np.array([True]))
    assert "Paris" in answer
    assert "What is" not in answer


def test_llava_sees_each_requests_own_image_at_the_full_batch(deliver, llm_runtime):
    if not llm_runtime.tensorrt_version:
        pytest.skip(f"LLaVA needs engines, and TensorRT-LLM {llm_runtime.tensorrt_llm_version} builds none")
    spec, launcher = deliver("llava")
    colours = ["red", "blue"] * (spec.build.llm.max_batch_size // 2)
    with launched(launcher) as client, ThreadPoolExecutor(len(colours)) as pool:
        answers = pool.map(lambda c: generate(client, "What color is this image?", image_input=picture(c)), colours)
        wrong = [(colour, text) for colour, text in zip(colours, answers, strict=True) if colour not in text.lower()]
    assert wrong == []
