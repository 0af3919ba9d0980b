"""How an agent calibrates a model, and what its quantized engines wait for. The steps are shell scripts here."""

import pytest

from enginefleet.agent.assigned import AssignedEngine, LastFailure, may_compile
from enginefleet.api.calibration import Calibration, Recipe
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.tokens import token_hash
from enginefleet.diagnosis import Reason
from tests.unit.agent.allocation.test_gpu_sharing import builds, shared, verifies
from tests.unit.agent.builders import COMPILE, GPUS, assignment
from tests.unit.agent.node import until
from tests.unit.agent.test_reconciler import node

__all__ = ["node", "shared"]

RECIPE = Recipe(ranges=[2.0])
FOUND = f"""echo '{Calibration(key="", recipes={"int8": RECIPE}).model_dump_json()}' >calibration.json"""
REFUSED = Recipe(problem=Problem.of(Reason.ACCURACY_LOSS, "too coarse", Stage.BUILD))


def in_precision(model, precision, **fields):
    revision = model.revision.replace(engine=model.revision.engine.replace(precision=precision))
    return model.replace(revision=revision, log_token_hash=token_hash("reader"), **fields)


def with_recipes(model, **recipes):
    return model.replace(calibration=Calibration(key=model.revision.calibration_key, recipes=recipes))


def order(node, script=FOUND, precision="int8", **fields):
    node.subprocesses(
        calibrate=f"{node.recording('calibrate')}; echo ranges found; {script}",
        build=f"{node.recording('build')}; echo compiled; {builds(0)}",
        verify=verifies(basis="Steady"),
    )
    node.assign(model := in_precision(assignment(sources=[node.offer("m")], **fields), precision, calibrate="1"))
    return model


def result(node):
    return until(lambda: node.report().calibrations[0].calibration)


def log(node):
    return node.cache.shared_with("/logs/m-1/l4-sm89", "reader").read_text()


def test_an_engine_waits_for_a_calibration_that_takes_no_gpu_and_runs_once(shared):
    shared.give(idle=True)
    model = order(shared)
    waiting = shared.report()
    assert waiting.engines[0].reason == "WaitingForCalibration"
    assert waiting.reservation is None
    found = result(shared)
    assert found == Calibration(key=model.revision.calibration_key, recipes={"int8": RECIPE})
    assert "ranges found" in log(shared)
    shared.restart(shared.report())
    assert shared.report().calibrations[0].calibration == found

    shared.give()
    shared.assign(model.replace(calibrate="", calibration=found))
    shared.until("Ready")
    assert shared.report().calibrations == []
    assert [gpu for gpu, _ in shared.runs("calibrate")] == [""]
    assert [task["calibration"]["recipes"]["int8"]["ranges"] for _, task in shared.runs("build")] == [[2.0]]
    assert log(shared).index("ranges found") < log(shared).index("compiled")


def test_a_refused_recipe_fails_the_engine_only_until_there_is_another(node):
    model = order(node).replace(calibrate="")
    node.assign(with_recipes(model, int8=REFUSED))
    (engine,) = node.report().engines
    assert (engine.state, engine.problem.message, engine.problem.scope) == ("Failed", "too coarse", "Class")
    assert node.runs("build") == []
    node.restart(node.report())
    node.assign(model.replace(calibration=Calibration(key="of other samples", recipes={"int8": RECIPE})))
    assert node.report().engines[0].reason == "WaitingForCalibration"
    node.assign(with_recipes(model, int8=RECIPE))
    node.until("Ready")


@pytest.mark.parametrize(
    ("script", "reason", "attempts"), [("exec sleep 60", "BuildTimeout", 1), ("kill -KILL $$", "HostOutOfMemory", 3)]
)
def test_a_step_that_keeps_failing_becomes_the_recipes_problem(node, monkeypatch, script, reason, attempts):
    monkeypatch.setattr("enginefleet.agent.assigned._FIRST_DELAY_SECONDS", 0)
    model = order(node, script, timeout_seconds=1)
    found = result(node)
    problem = found.recipes["int8"].problem
    assert (problem.reason, problem.transient, len(node.runs("calibrate"))) == (reason, False, attempts)
    node.assign(model.replace(calibrate="", calibration=found))
    assert (node.report().engines[0].problem, node.report().engines[0].attempts) == (problem, 1)


@pytest.mark.parametrize("reason", ["DiskFull", "CacheNotWritable"])
def test_a_fault_of_the_disk_is_never_stored_as_the_models(node, monkeypatch, reason):
    monkeypatch.setattr("enginefleet.agent.assigned._FIRST_DELAY_SECONDS", 0)
    order(node, f"""echo '{{"reason": "{reason}", "message": "no", "evidence": []}}' >failure.json; exit 1""")
    until(lambda: node.report().calibrations[0].calibration or len(node.runs("calibrate")) > 4)
    assert node.report().calibrations[0].calibration is None


def test_a_failed_copy_backs_off(node):
    model = order(node)
    node.assign(model.replace(sources=[model.sources[0].replace(url=f"{model.sources[0].url}-gone")]))
    until(lambda: "SourceUnavailable" in (node.report().calibrations[0].message or ""))
    assert node.report().calibrations[0].calibration is None
    assert node.agent.has_timed_waits
    assert len(node.requests) == 1


@pytest.mark.parametrize(("precision", "gives_way"), [("auto", True), ("int8", False)])
def test_only_a_calibration_that_no_engine_waits_for_gives_way(node, precision, gives_way):
    model = order(node, "exec sleep 60", precision)
    until(lambda: node.report() and node.runs("calibrate"))
    job = node.agent._job
    assert node.runs("calibrate")[0][1]["revision"]["engine"]["precision"] == precision
    assert node.report().engines[0].state == ("Ready" if gives_way else "Waiting")
    node.assign(model, assignment("next", sources=[node.offer("next", 3)]))
    assert node.report().engines[1].reason == "Queued"
    assert job.cancelled.is_set() == gives_way
    node.assign(model.replace(calibrate=""))
    node.report()
    assert job.cancelled.is_set()


def test_it_does_not_give_way_to_a_build_that_cannot_start(shared):
    model = order(shared, "exec sleep 60", "auto")
    until(lambda: shared.report() and shared.runs("calibrate"))
    shared.give("trainer")
    shared.assign(model, assignment("next", sources=[shared.offer("next", 3)], share_gpu=False))
    assert "build.shareGpu is false" in shared.report().engines[1].message
    assert not shared.agent._job.cancelled.is_set()


@pytest.mark.parametrize("compiles", [True, False])
def test_nothing_is_compiled_without_a_recipe_however_often_copies_fail(compiles):
    model, engine = in_precision(assignment(), "int8"), COMPILE.replace(compile=compiles)
    failure = LastFailure(Problem.of(Reason.SOURCE_UNAVAILABLE, "no peer answers", Stage.FETCH), "", attempts=5)
    models = (model, with_recipes(model, int8=REFUSED), with_recipes(model, int8=RECIPE))
    assert [may_compile(AssignedEngine(each, engine, GPUS, "580"), failure) for each in models] == [False, False, True]
