"""Language models, from the same kind of manifest. TensorRT-LLM's tools and backends are stand-ins."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from e2e.harness.fleet import SYSTEM, connect
from e2e.harness.routers import await_pods
from e2e.images import product
from e2e.llm.fixtures import apply_example, hub, runtime
from e2e.models import checkpoints
from e2e.simulation import gpus
from e2e.simulation.llm_bases import ENGINE_VERSION, LLM_API_VERSION

__all__ = ["apply_example", "hub"]


def generate(lab, name, prompt, tokens):
    with lab.address(name, "http") as address:
        lab.await_route(address)
        request = {"text_input": prompt, "max_tokens": tokens}
        return requests.post(f"http://{address}/v2/models/{name}/generate", json=request, timeout=30).json()


def test_a_checkpoint_is_refused_on_a_vgpu_and_where_it_answers_wrongly_and_then_served(lab, apply_example, tmp_path):
    lab.hardware(one=[gpus.a100_vgpu()])
    apply_example("smollm", checkpoints.narrow_smollm(tmp_path))

    failure = lab.wait("smollm", lambda s: s.last_failure_info and s.gpu_classes).last_failure_info
    assert failure.reason == "MemoryPoolsUnsupported"
    assert "pciPassthru0.cfg.enable_uvm=1" in failure.remedy
    assert "grid-a100-20c-sm80 is skipped" in lab.cli("explain", "smollm", "--node=one")
    assert not lab.engines("one", runtime="llm")

    lab.change_gpus("one", memory_pools=True, inference_error=0.1)
    # As the virtual machine's restart would.
    lab.cluster.kubectl("delete", "pods", "-n", SYSTEM, "-l=enginefleet.dev/runtime=llm")
    assert "the reference prefers" in lab.wait_failure("smollm", "AccuracyLoss").evidence[0]
    assert "--max_batch_size 16 --max_input_len 768 --max_seq_len 1024" in lab.cli("logs", "smollm")
    assert not lab.pods("smollm")

    lab.change_gpus("one", inference_error=0)
    lab.kubectl("annotate", "imodel/smollm", "enginefleet.dev/retry=1")
    (served,) = lab.wait_ready("smollm").gpu_classes
    assert served.throughput_per_second
    assert served.compared_with.startswith("The original checkpoint") is True
    assert served.not_checked is None
    log = lab.cli("logs", "smollm")
    assert "Answered a prompt of 768 tokens" in log
    assert "Answered at batch 16" in log

    answer = generate(lab, "smollm", "Once upon a time", 5)["text_output"]
    assert answer.startswith("Once upon a time")
    assert len(answer) > len("Once upon a time")
    assert "Once upon a time" in lab.cli("infer", "smollm").partition("text_output")[2].splitlines()[0]
    assert "1023" in generate(lab, "smollm", "a" + " a" * 1023, 5)["error"]


def test_incident_llava_built_for_32_that_fails_at_7_never_serves(lab, apply_example, tmp_path):
    lab.hardware(one=[gpus.l4().but(largest_working_batch=6)])
    apply_example("llava", checkpoints.tiny_llava(tmp_path))

    failure = lab.wait("llava", lambda s: s.condition("Stalled")).last_failure_info
    assert failure.reason == "ShapeOutsideProfile"
    assert failure.stage == "Verify"
    assert "built for batch 32, it works at 6 and fails at 7" in failure.message
    assert "--max_multimodal_len 18432" in lab.cli("logs", "llava")
    assert not lab.pods("llava")

    lab.change_gpus("one", largest_working_batch=None)
    lab.kubectl("annotate", "imodel/llava", "enginefleet.dev/retry=1")
    assert "takes no images" in lab.wait_ready("llava").gpu_classes[0].not_checked
    assert "text_output" in lab.cli("infer", "llava")
    request = {
        "text_input": np.array(["word1 word2"], object),
        "max_tokens": np.array([4], np.int32),
        "image_input": np.zeros((1, 3, 336, 336), np.float16),
    }
    with lab.address("llava", "grpc") as address, ThreadPoolExecutor(32) as pool:
        lab.await_route(address)
        with connect(address, "grpc", "llava") as infer:
            answers = [reply.as_numpy("text_output").item() for reply in pool.map(infer, [request] * 32)]
    assert [len(answer.split()) for answer in answers] == [4] * 32


@pytest.mark.long
def test_tensor_parallelism_takes_two_gpus_of_one_class(lab, apply_example, tmp_path):
    lab.hardware(one=[gpus.rtx_3090(), gpus.rtx_4090()])
    apply_example("smollm", checkpoints.tiny_llama(tmp_path), tensorParallelism=2)
    status = lab.wait("smollm", lambda s: len(s.gpu_classes) == 2)
    assert {entry.reason for entry in status.gpu_classes} == {"TooFewGPUs"}

    lab.hardware(one=[gpus.l4().but(pass_milliseconds=10) for _ in range(2)])
    lab.wait_ready("smollm")
    (pod,) = lab.pods("smollm")
    assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert generate(lab, "smollm", "a, a.", 5)["text_output"].count("word") == 5

    # It lasts well past the drain, and mpirun would give it one second more.
    with ThreadPoolExecutor() as pool:
        request = {"text_input": "a", "max_tokens": 1000}
        url = f"http://{pod['status']['podIP']}:8000/v2/models/smollm/generate"
        answer = pool.submit(requests.post, url, json=request, headers={"Connection": "close"}, timeout=60)
        lab.kubectl("delete", "pod", pod["metadata"]["name"], "--timeout=30s")
        assert answer.result().json()["text_output"].count("word") == 1000


@pytest.mark.long
def test_the_same_manifest_moves_to_a_runtime_without_engines(lab, apply_example, tmp_path):
    direct = product.build_llm(LLM_API_VERSION)
    lab.cluster.load_images(*direct.all)
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    apply_example("smollm", checkpoints.narrow_smollm(tmp_path))
    first = lab.wait_ready("smollm").serving_revision
    assert "trtllm-build" in lab.cli("logs", "smollm")

    lab.install(runtime(direct, LLM_API_VERSION))
    try:
        assert lab.approve_change("smollm").losses == ["the input min_tokens is gone"]
        lab.wait("smollm", lambda s: s.state == "Ready" and s.serving_revision != first)
        assert "there is nothing to compile" in (log := lab.cli("logs", "smollm"))
        assert "Answered at batch 16" in log
        await_pods(lab, "server", 1)
        assert lab.pods("smollm")[0]["spec"]["containers"][0]["image"] == direct.triton
        assert generate(lab, "smollm", "Once upon a time", 5)["text_output"].startswith("Once upon a time")
    finally:
        lab.install(runtime(lab.llm, ENGINE_VERSION))
