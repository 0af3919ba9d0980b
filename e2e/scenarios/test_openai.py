"""`protocol: openai`, with OpenAI's own client. `trtllm-serve` is a stand-in under the real uvicorn."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import requests

from e2e.cluster.shell import wait_until
from e2e.llm.fixtures import apply_example, hub
from e2e.models import checkpoints
from e2e.simulation import gpus
from e2e.simulation.inside_llm.llm import USAGE_REPORT
from tests.chart import dashboard
from tests.unit.engine.llm.hybrid_configs import mixed

__all__ = ["apply_example", "hub"]

NAME = "smollm-chat"
HELLO = [{"role": "user", "content": "a, a."}]
ROUTED = {"router": {"replicas": 1}}


@contextmanager
def client_of(lab):
    with lab.address(NAME, "http") as address:
        lab.await_route(address)
        with openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0, timeout=60) as client:
            yield client


def said(client, **fields):
    return client.chat.completions.create(model=NAME, messages=HELLO, **{"max_tokens": 8} | fields).choices[0]


def streams_through_a_change(lab, client, **change):
    """Each stream lasts 10 s, so the pod that is replaced has some in flight long after its drain of 3 s."""
    before = lab.wait(NAME, lambda status: status.history.last_good).history.last_good.id
    old_pods = lab.pod_names(NAME)

    def has_changed():
        pods = {name.removeprefix("pod/") for name in lab.kubectl("get", "pods", "-o=name").split()}
        return lab.model(NAME).status.history.last_good.id != before and not old_pods & pods

    def stream():
        usage = {"include_usage": True}
        chunks = list(
            client.chat.completions.create(
                model=NAME, messages=HELLO, max_tokens=1000, stream=True, stream_options=usage
            )
        )
        return chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens

    with ThreadPoolExecutor(16) as pool:
        streams = [pool.submit(stream)]
        lab.edit(NAME, **change)
        while not has_changed():
            assert len(streams) < 120
            streams.append(pool.submit(stream))
            time.sleep(1)
        assert {future.result() for future in streams} == {("length", 1000)}


def slow_l4s(count):
    return [gpus.l4().but(pass_milliseconds=10) for _ in range(count)]


def test_a_model_chats_and_streams_through_a_rollout_behind_the_router(lab, apply_example, monitor, tmp_path):
    lab.hardware(one=slow_l4s(2))
    apply_example(NAME, checkpoints.narrow_smollm(tmp_path), ROUTED, backend="pytorch")
    status = lab.wait_ready(NAME)
    assert status.url == f"http://{NAME}.{lab.namespace}.svc:8000/v1"
    assert status.gpu_classes[0].compared_with.startswith("The original checkpoint")

    log = lab.kubectl("logs", "-l=enginefleet.dev/role=server", "--tail=-1")
    assert "Uvicorn running" in log
    assert USAGE_REPORT not in log

    with client_of(lab) as client:
        assert requests.post(str(client.base_url.join("/release_memory")), timeout=10).status_code == 403
        assert [model.id for model in client.models.list()] == [NAME]
        chat = client.chat.completions.create(model=NAME, messages=HELLO, max_tokens=8)
        plain = client.completions.create(model=NAME, prompt=HELLO[0]["content"], max_tokens=8)
        assert chat.usage.prompt_tokens > plain.usage.prompt_tokens + 20  # the template's system message
        assert chat.model == NAME
        assert chat.usage.completion_tokens == 8
        text = chat.choices[0].message.content
        stopped = said(client, stop=[text[12:]])
        assert stopped.message.content == text[:12]
        assert stopped.finish_reason == "stop"
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model=NAME, prompt="a" + " a" * 3000)

        messages = json.loads(lab.cli("infer", NAME, "-m", "a, a.", "-m", "Go on.", "-o", "json"))["messages"]
        assert [message["role"] for message in messages] == ["user", "assistant"] * 2
        assert messages[1]["content"].startswith(text)

        own = f'{{namespace="{lab.namespace}", model="{NAME}"}}'
        for series in (
            "trtllm_request_success_total",
            "enginefleet_openai_requests_total",
            "enginefleet_router_requests_total",
        ):
            wait_until(series, lambda name=series: monitor.query(f"{name}{own} > 0"), 30)
        for query in dashboard.queries("openai"):
            wait_until(query, lambda query=query: said(client) and monitor.query(query), 30)
        streams_through_a_change(lab, client, env=[{"name": "CHANGED", "value": "yes"}])


@pytest.mark.long
def test_streams_outlast_a_rollout_with_tensor_parallelism_and_no_router(lab, apply_example, tmp_path):
    lab.hardware(one=slow_l4s(4))
    apply_example(NAME, checkpoints.tiny_chat(tmp_path), tensorParallelism=2)
    lab.wait_ready(NAME)
    with client_of(lab) as client:
        # Without the router, a connection that is kept alive stays with its pod.
        closing = client.with_options(default_headers={"Connection": "close"})
        streams_through_a_change(lab, closing, env=[{"name": "CHANGED", "value": "yes"}])


@pytest.mark.long
def test_a_canary_gets_its_share_of_chats_and_a_sleeping_model_wakes_for_one(lab, apply_example, tmp_path):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    apply_example(NAME, checkpoints.tiny_chat(tmp_path / "first"), ROUTED)
    lab.wait_ready(NAME)
    with client_of(lab) as client:
        first = said(client).message.content
        other = checkpoints.tiny_chat(tmp_path / "second")
        weights = checkpoints.llama_tensors(checkpoints.TINY_LLAMA)
        checkpoints.write_tensors(other / "model.safetensors", weights | {"lm_head.weight": -weights["lm_head.weight"]})
        apply_example(NAME, other, ROUTED | {"canaryTrafficPercent": 50, "storageUri": "hf://team/second"})
        assert lab.wait(NAME, lambda status: status.state == "Canary").canary.difference.relative_error > 0.9
        assert 10 <= sum(said(client).message.content == first for _ in range(60)) <= 50

        lab.edit(NAME, canaryTrafficPercent=100, sleepAfterSeconds=5)
        lab.wait(NAME, lambda status: status.state == "Sleeping")
        wait_until(
            "the pods to go", lambda: not lab.kubectl("get", "pods", "-l=enginefleet.dev/role=server", "-o=name")
        )
    with client_of(lab) as client:
        assert requests.get(str(client.base_url.join("/health")), timeout=5).ok
        assert lab.model(NAME).status.state == "Sleeping"
        assert said(client).message.content != first


@pytest.mark.long
def test_fp8_goes_to_pytorch_on_the_gpus_that_can_and_is_held_to_its_answers(lab, apply_example, tmp_path):
    lab.hardware(one=[gpus.t4(), gpus.a100()])
    checkpoint = checkpoints.tiny_chat(tmp_path, auto_map={"AutoConfig": "code.Config"})
    (checkpoint / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    apply_example(NAME, checkpoint, {"replicas": 0})
    status = lab.wait(NAME, lambda status: len(status.gpu_classes) == 2)
    reasons = {entry.compute_capability: entry.reason for entry in status.gpu_classes if entry.state == "Skipped"}
    assert reasons == {"7.5": "UnsupportedSM", "8.0": "DtypeNotOnGPU"}

    lab.hardware(one=[gpus.l4()])
    lab.edit(NAME, replicas=1, validation={"prompts": [{"prompt": "a, a.", "contains": "Paris"}]})
    assert "validation.prompts[0]: the answer lacks 'Paris'" in lab.wait_failure(NAME, "AccuracyLoss").message


@pytest.mark.long
def test_a_hybrid_in_mixed_precision_is_served_and_restarts_after_a_sticky_cuda_error(lab, apply_example, tmp_path):
    lab.hardware(one=[gpus.l4()])
    hybrid = {"architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "num_hidden_layers": None}
    checkpoint = checkpoints.tiny_chat(tmp_path, layers_block_type=["mamba", "attention"], ssm_state_size=16, **hybrid)
    (checkpoint / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "MIXED_PRECISION"}}))
    (checkpoint / "quant_cfg.json").write_text(json.dumps(mixed("FP8", "NVFP4")))
    apply_example(NAME, checkpoint, ROUTED)
    status = lab.wait(NAME, lambda status: status.gpu_classes and status.gpu_classes[0].reason == "DtypeNotOnGPU")
    assert [kind.layers for kind in status.source.checkpoint.kv_cache] == [1]

    lab.hardware(one=[gpus.rtx_5090()])
    lab.wait_ready(NAME)
    with client_of(lab) as client:
        before = said(client).message.content
        lab.change_gpus("one", sticky_error="an illegal memory access was encountered")
        with pytest.raises(openai.InternalServerError, match="illegal memory access"):
            said(client)
        lab.change_gpus("one", sticky_error=None)
        (warning,) = lab.wait(NAME, lambda status: status.warnings and status.state == "Ready").warnings
        assert warning.reason == "IllegalMemoryAccess"
        assert said(client).message.content == before


@pytest.mark.long
def test_without_a_reference_the_class_that_differs_from_the_others_fails(lab, apply_example, tmp_path):
    lab.hardware(one=[gpus.a100().but(inference_error=0.2), gpus.l4(), gpus.rtx_4090().but(inference_error=0.002)])
    awq = {"quant_method": "awq", "bits": 4}
    apply_example(NAME, checkpoints.tiny_chat(tmp_path, quantization_config=awq), {"replicas": 0})

    status = lab.wait(
        NAME, lambda status: [entry.state for entry in status.gpu_classes] == ["Failed", "Ready", "Ready"]
    )
    assert status.last_failure_info.reason == "AccuracyLoss"
    assert "prompts differently from" in status.last_failure_info.message
    assert "does not read weights in AWQ" in status.gpu_classes[1].not_checked


@pytest.mark.long
def test_what_the_runtime_cannot_serve_is_refused_before_its_weights_are_asked_for(lab, apply_example, hub, tmp_path):
    lab.hardware(one=[gpus.l4()])
    hub.requests.clear()
    apply_example(NAME, checkpoints.tiny_chat(tmp_path, model_type="olmo2", architectures=["Olmo2ForCausalLM"]))
    assert "does not know Olmo2ForCausalLM" in lab.wait_failure(NAME, "UnsupportedModel").message
    asked = " ".join(request.path for request in hub.requests)
    assert "config.json" in asked
    assert "safetensors" not in asked


@pytest.mark.long
def test_a_model_grows_for_its_first_tokens_and_not_for_its_long_answers(lab, apply_example, tmp_path):
    """An answer takes about 3 s, and a pod has two at once."""
    lab.hardware(one=slow_l4s(3))
    options = {"maxReplicas": 3, "targetLatencyMs": 2000, "scaleDownAfterSeconds": 20}
    checkpoint = checkpoints.narrow_smollm(tmp_path)
    apply_example(NAME, checkpoint, ROUTED | {"autoscaling": options}, backend="pytorch", maxBatchSize=2)
    lab.wait_ready(NAME)

    def send_until(condition, pause):
        deadline, streams = time.monotonic() + 150, []
        while not condition(status := lab.model(NAME).status):
            assert time.monotonic() < deadline, status.capacity
            streams.append(pool.submit(lambda: list(client.chat.completions.create(**asked))))
            time.sleep(pause)
        assert {future.result()[-1].choices[0].finish_reason for future in streams} == {"length"}
        return status

    asked = {"model": NAME, "messages": HELLO, "max_tokens": 300, "stream": True}
    with client_of(lab) as client, ThreadPoolExecutor(64) as pool:
        status = send_until(lambda status: status.capacity.p99_ms, 4)
        assert 10 < status.capacity.p99_ms < 2000
        assert status.desired_replicas == 1
        send_until(lambda status: status.available_replicas > 1, 0.8)
    lab.wait(NAME, lambda status: status.replicas == 1)
