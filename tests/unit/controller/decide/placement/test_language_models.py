"""Where a language model may run, and what its pods ask for."""

import pytest

from enginefleet.api.model_status import ModelStatus
from enginefleet.api.source.fetch import PinnedSource
from enginefleet.api.spec.llm import Checkpoint
from tests.unit.controller.world import DIGEST, RUNTIME, World, gpu

EIGHT_B = Checkpoint(
    model_type="llama",
    dtype="bfloat16",
    context_length=8192,
    layers=32,
    heads=32,
    kv_heads=8,
    head_size=128,
    parameters=8_030_000_000,
)
LLM_RUNTIME = RUNTIME.replace(tensorrt_llm_version="1.2.1")
A100 = gpu("NVIDIA A100", 80, memory_mib=81920, memory_pools=True)
H100 = gpu("NVIDIA H100", 90, memory_mib=81920, memory_pools=True)


def llm_world(nodes, *, runtime=LLM_RUNTIME, dra=False, replicas=1, **llm):
    spec = {"storageUri": "hf://o/r", "modelFormat": {"name": "tensorrt-llm"}, "build": {"llm": llm}}
    world = World(nodes, dra=dra, pinned=False, replicas=replicas, **spec)
    world.settings = world.settings.replace(runtimes={"default": runtime})
    for node in nodes:
        world.change_agent(node, runtime=runtime)
    source = PinnedSource(request=world.model.source_request, digest=DIGEST, checkpoint=EIGHT_B)
    world.model = world.model.replace(status=ModelStatus(source=source))
    world.step()
    return world


@pytest.mark.parametrize(
    ("gpus", "llm", "reason"),
    [
        ([A100.replace(memory_pools=False, vgpu=True)], {}, "MemoryPoolsUnsupported"),
        ([A100], {"tensorParallelism": 2}, "TooFewGPUs"),
        ([A100.replace(mig_profile="7g.80gb")] * 2, {"tensorParallelism": 2}, "TooFewGPUs"),
        ([A100, A100, H100, H100], {"tensorParallelism": 2}, "UnusableGPUOnNode"),
        ([A100], {"maxSeqLen": 8193}, "TokenLimitExceeded"),
    ],
)
def test_nothing_is_built_where_the_model_cannot_run(gpus, llm, reason):
    world = llm_world({"n": gpus}, **llm)

    assert world.status.last_failure_info.reason == reason
    assert not world.orders()


def test_a_gpu_that_is_too_small_is_skipped_while_another_builds():
    world = llm_world({"big": [A100], "small": [gpu("NVIDIA A2", 86, memory_mib=15360, memory_pools=True)]})

    assert world.compilers() == ["big"]
    assert {found.product: found.state for found in world.status.gpu_classes}["NVIDIA A2"] == "Skipped"


def test_each_format_needs_its_own_kind_of_runtime():
    onnx = World({"n": [A100]})
    onnx.settings = onnx.settings.replace(runtimes={"default": LLM_RUNTIME})
    onnx.step()

    for world in (onnx, llm_world({"n": [A100]}, runtime=RUNTIME)):
        assert world.status.last_failure_info.reason == "RuntimeNotFound"


def test_a_pod_asks_for_all_of_its_gpus_and_so_does_its_placeholder():
    world = llm_world({"n": [A100] * 5}, tensorParallelism=2, replicas=3)
    assert world.plan.placements[0].nodes["n"].free_slots == 2
    placeholder = world.placeholders()["spec"]
    world.verify_everywhere()
    world.add_pod("n")

    for spec in (placeholder, world.deployment()["spec"]):
        assert spec["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert placeholder["replicas"] == 1
    assert world.plan.placements[0].nodes["n"].free_slots == 1


def test_with_dra_a_mixed_node_gives_a_pod_gpus_of_one_product():
    world = llm_world({"n": [A100, A100, H100, H100]}, dra=True, tensorParallelism=2)
    world.verify_everywhere()

    devices = world.object("ResourceClaimTemplate")["spec"]["spec"]["devices"]
    assert devices["requests"][0]["exactly"]["count"] == 2
    assert devices["constraints"] == [{"matchAttribute": "gpu.nvidia.com/productName"}]
    assert world.labelled() == ["n"]
