from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e.simulation.inside.graph import round_differently
from enginefleet.engine.onnx import verify
from enginefleet.engine.onnx.graph.loading import read_graph
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.onnx.quantize.calibrate import calibration_for
from enginefleet.engine.task import (
    BUILT_FILE,
    DECISIONS_FILE,
    MODEL_FILE,
    NETWORK_FILE,
    VERIFIED_FILE,
    Network,
    VerificationResult,
)
from enginefleet.engine.triton.timing import ComputeStats
from tests.onnx_models import save
from tests.unit.engine.half import HalfPrecision
from tests.unit.engine.specs import task, tensor


@pytest.fixture
def verify_model(tmp_path, monkeypatch):
    """Verification, with FP16 arithmetic on the CPU in Triton's place. `fault` spoils the engine's answers."""

    def run(
        model, validation=None, *, fault=lambda answer, inputs: {}, published=None, triton=None, recipe=None, **options
    ) -> VerificationResult:
        source = model if isinstance(model, Path) else save(model, tmp_path / "source")
        order = task(
            source.parent, engine={"precision": "fp16", **options}, validation=validation or {}, triton=triton or {}
        )
        (engine := tmp_path / "engine").mkdir(exist_ok=True)
        if order.revision.quantized_precisions and not recipe:
            recipe = order.replace(calibration=calibration_for(order, tmp_path)).recipe
        decisions = prepare(source, order.revision.engine, engine, recipe=recipe)
        outputs = [
            tensor(value.name, *(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim))
            for value in read_graph(engine / MODEL_FILE).graph.output
        ]
        (engine / NETWORK_FILE).write_text(Network(inputs=check_onnx_file(source), outputs=outputs).model_dump_json())
        (engine / DECISIONS_FILE).write_text(decisions.model_dump_json())
        (engine / BUILT_FILE).write_text('{"buildSeconds": 1}')
        if recipe:  # a GPU rounds to other steps than the CPU that judged the recipe
            round_differently(graph := read_graph(engine / MODEL_FILE))
            (engine / MODEL_FILE).write_bytes(graph.SerializeToString())
        half, run.requests = HalfPrecision(engine / MODEL_FILE), []

        def infer(inputs):
            run.requests.append(inputs)
            answer = half.infer(inputs)
            return answer | fault(answer, inputs)

        monkeypatch.setattr(verify, "serve", lambda *_: nullcontext())
        served = SimpleNamespace(
            infer=infer, sender=lambda inputs: lambda: infer(inputs), compute_stats=lambda: ComputeStats(0, 0)
        )
        monkeypatch.setattr(verify, "ServedModel", lambda *_: served)
        verify.verify(order.replace(engine=engine, published=published), tmp_path)
        return VerificationResult.model_validate_json((tmp_path / VERIFIED_FILE).read_bytes())

    return run
