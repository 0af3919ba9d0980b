import pytest

from enginefleet.agent.sandbox.host_memory import memory_limit, reference_bytes
from enginefleet.api.spec.build import EngineOptions
from tests.unit.agent.builders import RUNTIME, assignment

GIB = 1 << 30


def test_a_language_model_gets_room_for_pytorch_on_each_gpu():
    onnx, llm = assignment().revision, assignment(gpus=4).revision
    llm = llm.replace(runtime=RUNTIME.replace(tensorrt_llm_version="1.2.1"))
    assert [memory_limit(8 * GIB, revision, GIB) for revision in (onnx, llm)] == [16 * GIB, 72 * GIB]


@pytest.mark.parametrize(
    ("largest", "engine_gib", "expected_gib"),
    [([8, 3, 640, 640], 5, 10), ([8, 8192], 0, 36), ([8, 1 << 20], 0, 48), ([8, 3, 8, 8], 1000, 48)],
    ids=["large activations", "long texts", "an absurd profile", "an absurd engine"],
)
def test_the_reference_gets_room_for_the_largest_shapes_up_to_twice_the_gpu(largest, engine_gib, expected_gib):
    options = EngineOptions(profiles=[{"x": dict.fromkeys(("min", "opt", "max"), largest)}])
    revision = assignment().revision.replace(engine=options)
    assert reference_bytes(revision, engine_gib * GIB, 24 * GIB) == expected_gib * GIB
