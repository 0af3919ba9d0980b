"""The real operator, with 200 models of 10 replicas on 5,000 simulated nodes: `python -m e2e.bench.fleet`."""

import argparse
import json
import statistics
import time

from e2e.bench.scale_fleet import Fleet, model_manifest
from e2e.bench.scale_probes import (
    Process,
    cpu_seconds,
    failover_seconds,
    memory_mb,
    note,
    provoke_repair,
    start_fleet,
    wait_for_rest,
)
from e2e.bench.scale_stage import ALL_CONTROLLERS, NAMESPACE, Stage, for_each, open_stage
from e2e.cluster.shell import wait_until
from enginefleet.kube.kinds import INFERENCE_MODEL

_NODES_PER_MODEL, _REPLICAS = 25, 10
_EDITS = 3
_HEARTBEAT_SECONDS = 300  # the kubelet's nodeStatusReportFrequency
_CALM_SECONDS, _CALM_CORES = 3, 0.1


def measure(nodes: int = 5000, rest_seconds: float = _HEARTBEAT_SECONDS) -> dict[str, float]:
    with open_stage(ALL_CONTROLLERS) as stage:
        fleet, operator = start_fleet(stage, nodes // 10)
        _deploy(stage, fleet, operator)
        tenth = _edit_cpu_seconds(stage, fleet, operator)
    with open_stage(ALL_CONTROLLERS) as stage:
        fleet, first = start_fleet(stage, nodes)
        figures = {"fleet_converge_s": _deploy(stage, fleet, first)}
        standby = stage.start_operator("standby")
        figures |= _rest(stage, fleet, first, rest_seconds)
        figures["fleet_edit_cpu_s"] = _edit_cpu_seconds(stage, fleet, first)
        figures |= _hand_over(stage, first, standby)
    figures["fleet_edit_growth"] = figures["fleet_edit_cpu_s"] / tenth
    return {key: round(value, 2) for key, value in figures.items()}


def _deploy(stage: Stage, fleet: Fleet, operator: Process) -> float:
    earlier, started = len(stage.writes()), time.time()
    names = [_name(index) for index in range(max(len(fleet.agents) // _NODES_PER_MODEL, _EDITS))]
    for_each(lambda name: stage.api.create(INFERENCE_MODEL, model_manifest(name, _REPLICAS)), names)
    wait_until("the last model's pods", lambda: fleet.revisions_served(names[-1]), timeout=1800)
    wait_for_rest(stage, fleet)
    assert all(len(fleet.revisions_served(name)) == _REPLICAS for name in names)
    note(f"{len(names)} models serve", operator, stage.writes()[earlier:])
    return stage.writes()[-1].at.timestamp() - started


def _rest(stage: Stage, fleet: Fleet, operator: Process, seconds: float) -> dict[str, float]:
    earlier, cpu, started = len(stage.writes()), cpu_seconds(operator), time.monotonic()
    fleet.send_heartbeats(seconds)
    cores = (cpu_seconds(operator) - cpu) / (time.monotonic() - started)
    writes = stage.writes()[earlier:]
    note("rested", operator, writes)
    return {"fleet_idle_cpu_percent": 100 * cores, "fleet_idle_writes": len(writes)}


def _edit_cpu_seconds(stage: Stage, fleet: Fleet, operator: Process) -> float:
    """Returns the median cost of a new precision, which takes a model through placement, builds and a rollout."""

    def edit(name: str) -> float:
        earlier, cpu, (old,) = len(stage.writes()), cpu_seconds(operator), set(fleet.revisions_served(name))
        stage.api.merge(INFERENCE_MODEL, NAMESPACE, name, {"spec": {"build": {"precision": "fp32"}}})
        wait_until("the old pods to go", lambda: old not in fleet.revisions_served(name), timeout=600)
        wait_for_rest(stage, fleet)
        spent = cpu_seconds(operator) - cpu
        assert len(fleet.revisions_served(name)) == _REPLICAS
        note(f"edited {name} in {spent:.2f} s of CPU", operator, stage.writes()[earlier:])
        return spent

    return statistics.median(edit(_name(index)) for index in range(_EDITS))


def _hand_over(stage: Stage, first: Process, standby: Process) -> dict[str, float]:
    """The leader is killed. Then its successor is stopped, and a new process starts on the full fleet."""
    peaks = {"fleet_first_peak_mb": memory_mb(first, "VmHWM")}
    earlier = len(stage.writes())
    failover = failover_seconds(stage, first, _name(0))
    peaks["fleet_takeover_peak_mb"] = _peak_once_calm(standby)
    note(f"took over in {failover:.1f} s", standby, stage.writes()[earlier:])
    standby.terminate()
    standby.wait()
    started = time.monotonic()
    restarted = stage.start_operator("restarted")
    provoke_repair(stage, _name(0))
    restart = time.monotonic() - started
    peaks["fleet_restart_peak_mb"] = _peak_once_calm(restarted)
    note(f"restarted in {restart:.1f} s", restarted, stage.writes()[earlier:])
    return peaks | {"fleet_peak_mb": max(peaks.values()), "fleet_failover_s": failover, "fleet_restart_s": restart}


def _peak_once_calm(operator: Process) -> float:
    """Returns the peak memory after a new leader has planned everything once, which only its CPU use shows."""

    def is_calm() -> bool:
        cpu = cpu_seconds(operator)
        time.sleep(_CALM_SECONDS)
        return cpu_seconds(operator) - cpu < _CALM_SECONDS * _CALM_CORES

    wait_until("the first plans", is_calm, timeout=600)
    return memory_mb(operator, "VmHWM")


def _name(index: int) -> str:
    return f"model-{index:03}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="?", default=5000, help="With a model for every 25 nodes.")
    parser.add_argument("--rest-seconds", type=float, default=_HEARTBEAT_SECONDS, help="One heartbeat a node.")
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
