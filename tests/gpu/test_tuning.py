"""Calibrate, quantize and tune with the real TensorRT and Triton. Runs in the builder image, and prints its trials."""

import shutil
from importlib.util import find_spec

import numpy as np
import pytest

if not shutil.which("tritonserver"):
    pytest.skip("needs the builder image, which has TensorRT and Triton", allow_module_level=True)

from enginefleet.api.revision import CONVERTER_VERSION, Revision
from enginefleet.api.spec.build import LEAST_SM_FOR_FP8
from enginefleet.api.tuning import SearchLimits
from enginefleet.cli.local_gpu import LocalSteps
from enginefleet.cli.output import table_console
from enginefleet.cli.tuning_table import trial_table
from enginefleet.engine.task import SAMPLES_FILE, Task
from enginefleet.engine.tuning.driver import SearchJob, run_search
from tests.onnx_models import dense, normal, save

pytestmark = pytest.mark.skipif(not find_spec("tensorrt_bindings"), reason="this builder is for TensorRT-LLM")

ACCEPTED_ERROR, LATENCY_MS, SEARCH_SECONDS = 0.1, 1000, 120


@pytest.fixture
def calibrated(sandbox, workspace, runtime, gpu):
    """Returns a small model's revision in a precision, and its steps on the GPU once it has been calibrated."""
    source = save(dense(), workspace / "source").parent
    np.savez(source / SAMPLES_FILE, x=normal(128, 32))

    def calibrate(precision):
        revision = Revision(
            runtime_name="r",
            runtime=runtime,
            source_digest="",
            conversion=CONVERTER_VERSION,
            engine={"precision": precision},
            validation={"samples_uri": SAMPLES_FILE, "max_relative_error": ACCEPTED_ERROR},
        )
        steps = LocalSteps(sandbox, workspace, Task(model="model", revision=revision, source=source), gpu.gpu_class)
        steps.calibrate()
        return revision, steps

    return calibrate


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_quantized_engine_loses_what_its_calibration_found(calibrated, gpu, precision):
    if precision == "fp8" and gpu.sm < LEAST_SM_FOR_FP8:
        pytest.skip("this GPU has no FP8")
    revision, steps = calibrated(precision)
    recipe = steps.calibration.recipes[precision]
    assert recipe.problem is None
    assert all(recipe.ranges)

    error = steps.verify(revision, steps.build(revision)).measurements.relative_error

    print(f"{precision} on {gpu.product}: {error} on the GPU, and {recipe.loss.relative_error} on the CPU")
    # TensorRT may run a layer this small in FP16, so the error has no lower bound.
    assert 0 < error <= min(2 * recipe.loss.relative_error, ACCEPTED_ERROR)


def test_a_search_keeps_its_limits_and_the_accepted_shapes(calibrated, gpu):
    revision, steps = calibrated("auto")
    limits = SearchLimits(precision=True, serving=True, max_latency_ms=LATENCY_MS, timeout_seconds=SEARCH_SECONDS)
    job, seen = SearchJob(revision, gpu.gpu_class, gpu.sm, gpu.usable_mib, limits, steps.calibration), []

    result = run_search(job, steps, lambda progress, _: seen.append(progress))

    trials = seen[-1].trials
    table_console().print(f"{gpu.product}: {result.message}", trial_table(trials))
    assert not result.failed, result.message
    assert seen[-1].seconds < SEARCH_SECONDS + 5
    measured = [trial for trial in trials if trial.requests_per_second]
    assert len(measured) >= 3
    assert all(trial.p99_ms <= LATENCY_MS and trial.memory_mib <= gpu.usable_mib for trial in measured)
    assert all(trial.verdict for trial in trials)
    # So small a model may gain nothing on a fast GPU, and then has no winner.
    before = steps.verify(revision, steps.build(revision))
    tuned = revision.with_setting(gpu.gpu_class, result.winner)
    after = steps.verify(tuned, steps.build(tuned))
    assert after.interface.accepted_shapes == before.interface.accepted_shapes
    assert after.measurements.relative_error <= ACCEPTED_ERROR
