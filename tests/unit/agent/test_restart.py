"""When an agent exits to get a new container."""

from e2e.simulation import gpus
from enginefleet.agent.restart import RestartRule
from enginefleet.api.gpunode import AgentReport
from enginefleet.api.problem import Problem, Scope
from enginefleet.diagnosis import Reason
from tests.unit.agent.builders import GPUS, RUNTIME
from tests.unit.agent.gpus.test_inventory import node  # noqa: F401

WELL = AgentReport(runtime=RUNTIME, gpus=GPUS)


def failing(error):
    return WELL.replace(problems=[Problem.from_log(f"Failed to initialize NVML: {error}", "Check", Scope.NODE)])


def test_a_new_driver_ends_the_container_before_any_gpu_is_dropped(node, monkeypatch):  # noqa: F811
    card, rule = gpus.l4(), RestartRule()
    discovery = node(card, driver_version="580.65.06")
    monkeypatch.setenv(gpus.LIBRARIES_VARIABLE, "580.65.06")

    def report():
        found = discovery.inventory(0)
        return WELL.replace(gpus=found.gpus, problems=found.problems)

    assert rule.cause(report(), 0) is None
    node(card)
    stale = report()
    assert [(gpu.uuid, gpu.problem) for gpu in stale.gpus] == [(card.uuid, None)]
    assert rule.cause(stale, 1).reason == "NVMLInitFailure"

    born_stale = RestartRule()
    assert [bool(born_stale.cause(stale, now)) for now in (0, 599, 600)] == [False, False, True]


def test_another_driver_fault_restarts_the_agent_only_if_it_lasts():
    rule, unknown = RestartRule(), failing("Unknown Error")
    reports = {0: WELL, 1: unknown, 500: WELL, 501: unknown, 1100: unknown, 1101: unknown}
    assert [now for now, report in reports.items() if rule.cause(report, now)] == [1101]


def test_no_restart_without_a_driver_or_while_a_gpu_works():
    broken = [gpu.replace(problem=Problem.of(Reason.NVML_INIT_FAILURE, "cuInit", scope=Scope.GPU)) for gpu in GPUS]

    def restarts(report):
        rule = RestartRule()
        return any(rule.cause(report, now) for now in (0, 9999))

    assert not restarts(failing("Driver Not Loaded"))
    assert not restarts(WELL.replace(gpus=[broken[0], GPUS[1]]))
    assert restarts(WELL.replace(gpus=broken))
