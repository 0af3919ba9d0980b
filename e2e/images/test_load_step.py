"""The load step in the simulated builder image, against the real Triton."""

import pytest

from e2e.cluster.image_builder import run_in
from e2e.images import product
from e2e.models import tiny
from e2e.simulation import gpus, libraries
from enginefleet.engine.task import LOAD_FILE, SAMPLES_FILE, LoadResult, LoadTest
from tests.onnx_models import dense, parse, save
from tests.unit.engine.specs import task

pytestmark = pytest.mark.long

PASS_MS, PYTHON = 40, "/opt/enginefleet/bin/python"


def measured(job, model, tests, pass_milliseconds=PASS_MS, **revision):
    """Builds the model, and runs each load test on it."""
    card = gpus.l4().but(pass_milliseconds=pass_milliseconds)
    gpus.Fixture((card,)).write(job / "gpus.json")
    save(model, job / "source")
    building = task("/job/source", **revision)
    if building.revision.validation.samples_uri:
        tiny.save_classifier_samples(job / "source" / SAMPLES_FILE)
    steps = [("build", building)]
    steps += [("load", building.replace(engine=building.source.parent / "0/engine", load=test)) for test in tests]
    for index, (_, given) in enumerate(steps):
        (job / str(index)).mkdir()
        (job / f"{index}.json").write_text(given.model_dump_json())
    script = " && ".join(
        f"cd /job/{index} && {PYTHON} -m enginefleet.engine.onnx.{step} <../{index}.json >log 2>&1"
        for index, (step, _) in enumerate(steps)
    )
    volumes = {job: "/job", libraries.driver(libraries.for_images): "/driver:ro"}
    environment = {"LD_LIBRARY_PATH": "/driver", gpus.PATH_VARIABLE: "/job/gpus.json"}
    run_in(product.builder_image(), volumes, environment, "sh", "-c", script)
    return [LoadResult.model_validate_json((job / str(i + 1) / LOAD_FILE).read_text()) for i in range(len(tests))]


def test_goodput_follows_the_passes_and_the_latency_limit(tmp_path):
    tests = [LoadTest(batched=True, max_latency_ms=limit) for limit in (None, 150, 10)]
    revision = {"engine": {"maxBatchSize": 32}, "validation": {"samplesUri": "hf://a/b/samples.npz"}}

    free, limited, missed = measured(tmp_path, tiny.classifier(), tests, **revision)

    assert free.requests_per_second == pytest.approx(32 / (0.91 + 0.09 * 32) / PASS_MS * 1000, rel=0.2)
    assert free.memory_mib >= 518
    assert limited.p99_ms <= 150 < free.p99_ms
    assert 1 < limited.in_flight < 32
    assert limited.requests_per_second < free.requests_per_second
    assert missed.in_flight == 1
    assert missed.p99_ms >= PASS_MS


def test_a_model_without_a_batch_axis_answers_one_request_a_pass(tmp_path):
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { y = Relu(x) }")

    (found,) = measured(tmp_path, model, [LoadTest(batched=False)])

    assert found.requests_per_second == pytest.approx(1000 / PASS_MS, rel=0.2)


def test_a_fast_model_with_several_instances_takes_hundreds_of_requests_at_once(tmp_path):
    revision = {"engine": {"maxBatchSize": 256}, "triton": {"instanceCount": 2}}

    (found,) = measured(tmp_path, dense(), [LoadTest(batched=True)], pass_milliseconds=0, **revision)

    assert found.in_flight >= 512
    assert found.requests_per_second > 1000
