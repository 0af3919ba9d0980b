import pytest

from enginefleet.agent.assigned import LastFailure, assigned_engines, may_compile, missing_input
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.agent.jobs.attempts import AttemptTracker
from enginefleet.api.gpunode import AgentReport, EngineOrder
from enginefleet.api.problem import Problem, Stage
from enginefleet.diagnosis import Reason
from tests.unit.agent.builders import COMPILE, GPUS, RUNTIME, assignment, order

LOST = Problem.of(Reason.SOURCE_UNAVAILABLE, "refused", Stage.FETCH)
WRONG = Problem.of(Reason.ACCURACY_LOSS, "wrong", Stage.VERIFY)
COPY = EngineOrder(gpu_class="l4-sm89")


def test_pending_pods_go_first_and_absent_classes_are_left_out():
    jobs = [assignment("a"), assignment("b", EngineOrder(gpu_class="t4-sm75")), assignment("c", urgent=True)]
    assert [found.assignment.model for found in assigned_engines(jobs, Inventory(gpus=GPUS), RUNTIME)] == ["c", "a"]


@pytest.mark.parametrize(
    ("reason", "upgraded", "kept"),
    [(Reason.DRIVER_TOO_OLD, True, True), (Reason.DRIVER_TOO_OLD, False, False), (Reason.GPU_LOST, True, False)],
)
def test_an_upgrade_that_the_gpu_cannot_run_leaves_it_the_older_engine(reason, upgraded, kept):
    inventory = Inventory(gpus=[gpu.replace(problem=Problem.of(reason, "")) for gpu in GPUS])
    runtime = RUNTIME.replace(tensorrt_version="11.1.0.106") if upgraded else RUNTIME
    assert bool(assigned_engines([assignment()], inventory, runtime)) == kept


@pytest.mark.parametrize(("attempts", "delay"), [(1, 5), (2, 10), (7, 320), (8, 600), (10**6, 600)])
def test_back_off_doubles_up_to_ten_minutes(attempts, delay):
    failure = LastFailure(LOST, "", attempts, failed_at=100)
    assert not failure.is_due(99 + delay)
    assert failure.is_due(100 + delay)


def test_a_permanent_failure_is_never_retried():
    assert not LastFailure(WRONG, "").is_due(1e9)


@pytest.mark.parametrize(("problem", "attempts", "expected"), [(LOST, 1, False), (LOST, 2, True), (WRONG, 9, False)])
def test_a_node_compiles_when_peers_stay_out_of_reach(problem, attempts, expected):
    assert may_compile(order(engine=COPY), LastFailure(problem, "", attempts)) == expected


@pytest.mark.parametrize(
    ("engine", "runtime", "cached", "reason"),
    [
        (COMPILE, RUNTIME.replace(triton_image="older"), ["source_key"], "WaitingForRuntime"),
        (COMPILE, RUNTIME, [], "WaitingForSource"),
        (COMPILE, RUNTIME, ["source_key"], None),
        (COPY, RUNTIME, ["source_key"], "WaitingForBuilder"),
        (COPY, RUNTIME, ["source_key", "engine_key"], None),
    ],
)
def test_a_missing_input_gives_its_wait_reason(engine, runtime, cached, reason):
    owed = order(engine=engine)
    wait = missing_input(owed, runtime, [getattr(owed, key) for key in cached])
    assert (wait and wait.reason) == reason


@pytest.mark.parametrize(("change", "remembered"), [({}, True), ({"retry": "1"}, False), ({"driver": "590"}, False)])
def test_a_failure_survives_a_restart_but_not_a_new_retry_key(change, remembered):
    attempts = AttemptTracker(None)
    attempts.prune([order()])
    attempts.record(order(), WRONG, "a")
    restarted = AttemptTracker(AgentReport(runtime=RUNTIME, engines=[attempts.report(order(), None)]))
    restarted.prune([order(**change)])
    assert (restarted.last_failure(order()) is not None) == remembered
