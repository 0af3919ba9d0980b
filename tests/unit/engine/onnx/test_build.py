"""The build step, with NVIDIA's real parser and compiler (TensorRT-RTX) for a simulated L4."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.models.memory_hungry import ROW_BYTES, hungry
from e2e.simulation import gpus, host, plan
from enginefleet.diagnosis import Reason, diagnose_text
from enginefleet.engine.onnx.interface import stored_decisions
from enginefleet.engine.task import (
    BUILT_FILE,
    ENGINE_DIRECTORY,
    NETWORK_FILE,
    PLAN_FILE,
    TIMING_CACHE_FILE,
    BuildResult,
    Network,
    parse_progress,
)
from tests.onnx_models import dense, encoder, parse, save, unknown_operator
from tests.unit.engine.onnx.fp16.test_precision import HAZARDS
from tests.unit.engine.specs import span, task, tensor


def build(directory: Path, model, external=None, verbose=False, **options) -> subprocess.CompletedProcess[str]:
    source = save(model, directory / "source", external).parent
    return subprocess.run(
        [sys.executable, "-m", "enginefleet.engine.onnx.build"],
        input=task(source, engine=options).replace(verbose=verbose).model_dump_json(),
        cwd=directory,
        env=os.environ | host.environment(directory, gpus.Fixture((gpus.l4(),))),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_fp16_with_two_profiles_and_external_data(tmp_path):
    short, long = span([1, 1], [32, 16], [8, 8]), span([1, 17], [4, 128])
    options = {"precision": "fp16", "profiles": [{"*": short}, {"*": long}], "workspace_mib": 64}

    done = build(tmp_path, encoder(), "weights", **options)

    assert done.returncode == 0, done.stdout
    assert diagnose_text(done.stdout) is None
    network = Network.model_validate_json((tmp_path / ENGINE_DIRECTORY / NETWORK_FILE).read_bytes())
    assert network.inputs[0] == tensor("input_ids", -1, -1, datatype="INT64")
    assert network.outputs == [tensor("hidden", -1, -1, 8), tensor("score", -1)]
    header = plan.read(tmp_path / ENGINE_DIRECTORY / PLAN_FILE).header
    assert header.sm == 89
    assert header.fp16 is True
    assert [profile["attention_mask"] for profile in header.profiles] == [[r.min, r.opt, r.max] for r in (short, long)]
    assert "[TRT] [V]" not in done.stdout
    percents = [progress[0] for line in done.stdout.splitlines() if (progress := parse_progress(line))]
    assert percents == sorted(percents)
    assert percents[0] == 0
    assert 50 < percents[-1] <= 100
    assert len(set(percents)) > 2


def test_decisions_are_stored_with_the_plan_and_read_back_from_there(tmp_path):
    done = build(tmp_path, HAZARDS["in-a-branch"][0], precision="fp16")

    assert done.returncode == 0, done.stdout
    engine = tmp_path / ENGINE_DIRECTORY
    # Without the source, nothing could be derived anew.
    decisions = stored_decisions(task(tmp_path / "gone").replace(engine=engine))
    assert decisions.profiles == [{"x": span([1, 16], [8, 16], [4, 16])}]
    assert {"q", "v", "r"} <= set(decisions.fp32_nodes)
    assert plan.read(engine / PLAN_FILE).header.profiles == [{"x": [[1, 16], [4, 16], [8, 16]]}]


def test_the_memory_of_the_largest_shapes_is_recorded_even_from_a_verbose_log(tmp_path):
    done = build(tmp_path, hungry(2), verbose=True, max_batch_size=1024)

    assert "[TRT] [V]" in done.stdout
    assert diagnose_text(done.stdout) is None
    built = BuildResult.model_validate_json((tmp_path / ENGINE_DIRECTORY / BUILT_FILE).read_bytes())
    assert 1 <= built.instance_bytes / (1024 * ROW_BYTES) < 3
    assert plan.read(tmp_path / ENGINE_DIRECTORY / PLAN_FILE).header.activation_bytes > 0.9 * built.instance_bytes


def test_the_timing_cache_is_reused_and_a_foreign_one_replaced(tmp_path):
    options = {"precision": "fp32", "optimization_level": 1}
    (tmp_path / TIMING_CACHE_FILE).write_bytes(b"from another GPU")

    first, second = (build(tmp_path, dense(batch=2), **options) for _ in range(2))

    assert first.returncode == 0, first.stdout
    assert second.returncode == 0, first.stdout
    assert ["timing cache entries" in done.stdout for done in (first, second)] == [False, True]


@pytest.mark.parametrize(
    ("model", "reason", "words"),
    [
        (unknown_operator(), Reason.UNSUPPORTED_OPERATOR, "Frobnicate"),
        (
            parse("g (float[n, 4] x, int64[2] size) => (float[a, b] y) { y = Reshape(x, size) }"),
            Reason.UNSUPPORTED_DATA_TYPE,
            "the values of input 'size' set the shapes",
        ),
        (
            parse("g (float[n, 4] x) => (float[] y) { y = ReduceSum<keepdims = 0>(x) }"),
            Reason.UNSUPPORTED_DATA_TYPE,
            "output 'y' has no dimensions",
        ),
    ],
    ids=["unknown-operator", "shape-input", "scalar-output"],
)
def test_a_models_own_fault_is_diagnosed(tmp_path, model, reason, words):
    done = build(tmp_path, model, max_batch_size=4)

    diagnosis = diagnose_text(done.stdout, failed=True)
    assert done.returncode == 1, done.stdout
    assert diagnosis.reason == reason, done.stdout
    assert words in diagnosis.evidence[0]
    assert "Traceback" not in done.stdout
    assert not (tmp_path / ENGINE_DIRECTORY / PLAN_FILE).exists()
