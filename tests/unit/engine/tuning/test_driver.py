"""A whole search, with its steps run by a modelled GPU."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginefleet.api.calibration import Loss, Recipe
from enginefleet.api.problem import Problem
from enginefleet.api.tuning import TunedSetting
from enginefleet.diagnosis import Reason
from tests.unit.engine.specs import span
from tests.unit.engine.tuning.gpu import CLASS, RECIPES, Gpu


def values(gpu, name):
    return {getattr(trial.setting, name) for trial in gpu.progress.trials}


def test_it_finds_a_larger_batch_and_a_lower_precision_with_few_compiles(tmp_path):
    gpu = Gpu(tmp_path)

    result = gpu.search(precision=True)

    assert (result.winner.precision, result.winner.max_batch_size) == ("fp8", 256)
    assert result.winner.profiles == [{"x": span([1, 4], [256, 4])}]
    assert "times the ordinary setting" in result.message
    assert gpu.verdicts(precision="int8")[0] == "gains 3% over fp8, and a lower precision must gain 10%"
    assert sum(verdict.startswith("won") for verdict in gpu.verdicts()) == 1
    assert sum(step == "build" for step, _ in gpu.calls) <= 1 + 6
    assert all(trial.loss for trial in gpu.progress.trials)


def test_auto_alone_varies_only_the_precision_and_an_old_gpu_has_no_fp8(tmp_path):
    gpu = Gpu(tmp_path)

    result = gpu.search({"triton": {"instanceCount": 3}}, sm=80, precision=True, serving=False, max_latency_ms=500)

    assert [trial.setting.precision for trial in gpu.progress.trials] == [None, "fp16", "int8"]
    assert result.winner == TunedSetting(
        precision="int8", max_batch_size=8, instance_count=3, max_queue_delay_microseconds=0
    )


def test_tuning_alone_keeps_the_precision(tmp_path):
    gpu = Gpu(tmp_path)
    assert gpu.search({"engine": {"precision": "int8"}}).winner.precision == "int8"
    assert values(gpu, "precision") == {"int8"}


def test_a_recipe_with_a_problem_is_a_trial_without_figures(tmp_path):
    problem = Problem.of(Reason.ACCURACY_LOSS, "the error is 0.2")
    gpu = Gpu(tmp_path)

    result = gpu.search(precision=True, recipes={"int8": Recipe(problem=problem, loss=Loss(relative_error=0.2))})

    (int8,) = [trial for trial in gpu.progress.trials if trial.setting.precision == "int8"]
    assert (int8.requests_per_second, int8.loss.relative_error, int8.verdict) == (None, 0.2, "the error is 0.2")
    assert gpu.verdicts(precision="fp8") == ["the model was not calibrated for it"]
    assert result.winner.precision == "fp16"


def test_the_recipes_errors_say_which_precision_is_the_more_exact(tmp_path):
    recipes = RECIPES | {"fp8": Recipe(loss=Loss(relative_error=0.05))}
    gpu = Gpu(tmp_path, speeds={"fp16": 2, "int8": 3, "fp8": 3.2})
    assert gpu.search(precision=True, serving=False, recipes=recipes).winner.precision == "int8"


@pytest.mark.parametrize(
    ("has_batch_axis", "triton"), [(False, {}), (True, {"dynamicBatching": {"enabled": False}})], ids=["axis", "off"]
)
def test_without_dynamic_batching_only_the_instances_vary(tmp_path, has_batch_axis, triton):
    gpu = Gpu(tmp_path, has_batch_axis=has_batch_axis)

    result = gpu.search({"triton": triton}, max_latency_ms=60)

    assert values(gpu, "max_batch_size") == values(gpu, "max_queue_delay_microseconds") == {0}
    assert (result.winner.instance_count, result.winner.profiles) == (2, [])


def test_preferred_batch_sizes_keep_the_batch(tmp_path):
    gpu = Gpu(tmp_path)
    gpu.search({"triton": {"dynamicBatching": {"preferredBatchSizes": [4, 8]}}})
    assert values(gpu, "max_batch_size") == {8}


def test_it_starts_from_the_class_override_and_not_from_an_earlier_result(tmp_path):
    override = {"selector": {"classes": [CLASS]}, "profiles": [{"x": span([1, 4], [24, 4])}], "instanceCount": 2}
    tuned = {"maxBatchSize": 8, "instanceCount": 4, "maxQueueDelayMicroseconds": 7}
    gpu = Gpu(tmp_path)

    gpu.search({"overrides": [override], "tuned": {CLASS: tuned}})

    assert str(gpu.progress.trials[0].setting) == "default precision, batch 24, 2 instances"
    assert min(values(gpu, "max_batch_size")) == 24


def test_nothing_changes_if_no_setting_meets_the_limit(tmp_path):
    gpu = Gpu(tmp_path)

    result = gpu.search(precision=True, max_latency_ms=2)

    assert (result.winner, result.failed) == (None, False)
    assert "no usable setting meets the latency limit of 2 ms" in result.message
    assert all("misses the latency limit" in verdict for verdict in gpu.verdicts())
    assert values(gpu, "max_batch_size") == {8}


def test_a_precision_that_meets_a_limit_which_the_ordinary_one_misses_wins(tmp_path):
    result = Gpu(tmp_path).search(precision=True, max_latency_ms=8)
    assert result.winner.precision == "fp8"
    assert "which the ordinary setting misses" in result.message


def test_a_small_gain_is_not_worth_a_rollout(tmp_path):
    gpu = Gpu(tmp_path, fixed_ms=0.3)

    result = gpu.search()

    assert result.winner is None
    assert gpu.verdicts()[0].startswith("stays")
    assert "too little for a rollout" in gpu.verdicts(max_batch_size=32)[0]


@pytest.mark.parametrize(("limit", "batch"), [(None, 64), (4000, 32)])
def test_it_keeps_the_gpus_memory_and_the_models_share(tmp_path, limit, batch):
    gpu = Gpu(tmp_path, fixed_ms=200, row_mib=70)
    gpu.fails = lambda step, revision: revision.triton.instance_count > 1

    result = gpu.search(memory_mib=limit)

    assert result.winner.max_batch_size == batch
    assert f"more than the {limit or 9000} MiB" in gpu.verdicts(max_batch_size=128)[0]


@pytest.mark.parametrize("step", ["build", "verify", "load"])
def test_a_candidate_that_fails_loses_only_its_trial(tmp_path, step):
    gpu = Gpu(tmp_path, fails=lambda failing, revision: failing == step and revision.engine.precision == "fp16")

    result = gpu.search(precision=True)

    (verdict,) = gpu.verdicts(precision="fp16")
    assert verdict.startswith(f"AccuracyLoss: {step} went wrong")
    assert result.winner.precision == "fp8"


def test_the_next_best_wins_if_the_best_fails_its_own_verification(tmp_path):
    gpu = Gpu(tmp_path, fixed_ms=200)
    gpu.fails = lambda step, revision: step == "verify" and revision.triton.instance_count > 1

    result = gpu.search()

    assert (result.winner.max_batch_size, result.winner.instance_count) == (256, 1)
    assert gpu.verdicts(instance_count=2)[0].startswith("AccuracyLoss")


def test_a_search_fails_if_the_ordinary_setting_cannot_be_measured(tmp_path):
    result = Gpu(tmp_path, fails=lambda step, _: step == "load").search()
    assert (result.failed, result.winner) == (True, None)
    assert "load went wrong" in result.message


def test_a_search_that_gave_way_ends_like_one_that_did_not(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    steady, broken = Gpu(tmp_path / "a"), Gpu(tmp_path / "b", gives_way_at=(2, 7, 8, 15, 22))

    assert broken.search(precision=True) == steady.search(precision=True)
    assert broken.progress.trials == steady.progress.trials
    assert steady.progress.seconds < broken.progress.seconds < steady.progress.seconds + 200


@settings(deadline=None, max_examples=30)
@given(
    timeout=st.integers(10, 1200),
    gives_way_at=st.frozensets(st.integers(1, 30), max_size=3),
    failing=st.frozensets(st.integers(1, 30), max_size=3),
    fixed_ms=st.sampled_from([2, 20, 200]),
)
def test_it_ends_in_time_and_only_a_setting_that_was_verified_wins(timeout, gives_way_at, failing, fixed_ms):
    with TemporaryDirectory() as directory:
        gpu, passed = Gpu(Path(directory), fixed_ms=fixed_ms, gives_way_at=gives_way_at), []

        def fails(step, revision):
            passed.extend([revision] * (step == "verify" and len(gpu.calls) not in failing))
            return len(gpu.calls) in failing

        gpu.fails = fails
        result = gpu.search(precision=True, timeout_seconds=timeout)

    assert gpu.progress.seconds <= timeout
    assert all(gpu.verdicts())
    assert not result.winner or gpu.revision.with_setting(CLASS, result.winner).for_class(CLASS) in passed


def test_time_is_kept_to_verify_the_best_so_far(tmp_path):
    gpu = Gpu(tmp_path, fixed_ms=200)

    result = gpu.search({"triton": {"dynamicBatching": {"enabled": False}}}, timeout_seconds=75)

    assert result.winner.instance_count == 2
    assert result.message.endswith("(the search's time ran out)")
