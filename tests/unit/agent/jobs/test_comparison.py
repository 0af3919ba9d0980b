"""How an agent runs the comparison that it is ordered to. The step itself is a shell script here."""

import pytest

from enginefleet.api.gpunode import ComparisonOrder
from tests.unit.agent.builders import assignment
from tests.unit.agent.jobs.test_calibration import RECIPE, in_precision, with_recipes
from tests.unit.agent.node import until
from tests.unit.agent.test_reconciler import node  # noqa: F401

FOUND = """echo '{"relativeError": 0.5}' >difference.json"""


@pytest.fixture
def pair(node):  # noqa: F811
    """A node that holds both revisions, and whose steps record their GPU and their task."""
    node.old, node.new = (assignment(name, sources=[node.offer(name, len(name))], owner="m") for name in ("m", "mm"))
    node.assign(node.old, node.new)
    until(lambda: all(engine.state == "Ready" for engine in node.report().engines))
    return node


def order(pair, script=FOUND, *, holds_baseline=True, **fields):
    pair.subprocesses(compare=f"{pair.recording('compare')}; {script}")
    comparison = ComparisonOrder(**{"id": "1", "gpu_class": "l4-sm89", "baseline": pair.old.revision} | fields)
    pair.assign(*[pair.old] * holds_baseline, pair.new.replace(comparison=comparison))


def result(pair):
    return until(lambda: pair.report().comparisons[0].difference)


def runs(pair):
    """Returns the GPU of each run, and whether the canary and the serving revision had their engines."""
    return [(gpu, bool(task["engine"]), bool(task["baseline"]["engine"])) for gpu, task in pair.runs("compare")]


def test_both_engines_run_once_and_the_result_outlasts_the_agent(pair):
    order(pair)
    assert result(pair).relative_error == 0.5
    pair.restart(pair.report())
    assert pair.report().comparisons[0].difference.relative_error == 0.5
    assert runs(pair) == [("GPU-a", True, True)]
    pair.assign(pair.old, pair.new)
    assert pair.report().comparisons == []


def test_a_serving_revision_that_the_node_lacks_is_copied_and_runs_on_the_cpu(pair):
    other = assignment("other", sources=[pair.offer("other", 77)])
    order(pair, baseline=other.revision, sources=other.sources)
    assert result(pair).relative_error == 0.5
    assert runs(pair) == [("GPU-a", True, False)]


def test_a_quantized_serving_revision_runs_as_its_engine_or_by_its_recipe(pair):
    samples = pair.offer("samples", 5)
    old = pair.old.replace(
        revision=pair.old.revision.replace(name="m-2", samples_digest=samples.digest), sources=[samples]
    )
    pair.old = with_recipes(in_precision(old, "int8"), int8=RECIPE)
    pair.assign(pair.old, pair.new)
    until(lambda: all(engine.state == "Ready" for engine in pair.report().engines))
    order(pair, calibration=pair.old.calibration)
    assert result(pair).relative_error == 0.5
    assert runs(pair) == [("GPU-a", True, True)]
    assert pair.runs("compare")[0][1]["baseline"]["calibration"]["recipes"]["int8"]["ranges"] == RECIPE.ranges


def test_an_outdated_engine_is_not_loaded(pair):
    order(pair, baseline=pair.old.revision.replace(conversion=1))
    assert result(pair).relative_error == 0.5
    assert runs(pair) == [("GPU-a", True, False)]


def test_without_gpu_memory_it_does_not_wait(pair):
    pair.answers["nvml"] = pair.answers["nvml"] | {"gpus": [pair.answers["nvml"]["gpus"][0] | {"free_bytes": 1 << 20}]}
    pair.restart()
    order(pair)
    assert result(pair).relative_error == 0.5
    assert runs(pair) == [("", False, False)]


def test_a_failure_on_the_gpu_is_repeated_on_the_cpu(pair):
    order(pair, f"""case "$task" in *'"engine":"/'*) exit 1;; esac; {FOUND}""")
    assert result(pair).relative_error == 0.5
    assert [run[1:] for run in runs(pair)] == [(True, True), (False, False)]


def test_a_lasting_failure_is_the_result_and_harms_no_engine(pair):
    order(pair, """echo '{"reason": "InvalidGraph", "message": "no", "evidence": []}' >failure.json; exit 1""")
    assert result(pair).summary == "not compared: InvalidGraph: no"
    assert [engine.state for engine in pair.report().engines] == ["Ready", "Ready"]


def test_files_that_no_node_offers_are_waited_for(pair):
    order(pair, baseline=assignment("gone").revision)
    assert "no node offers the files of the serving release" in until(lambda: pair.report().comparisons[0].message)
    assert runs(pair) == []


def test_a_comparison_that_is_called_off_stops(pair):
    order(pair, "exec sleep 600")
    until(lambda: pair.report().comparisons[0].is_running and runs(pair))
    pair.assign(pair.old, pair.new)
    until(lambda: pair.report() and not pair.agent._job)
