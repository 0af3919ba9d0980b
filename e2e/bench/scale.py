"""The real operator, with 20 models held by every one of 1,000 simulated nodes: `python -m e2e.bench.scale`."""

import argparse
import json
import time

from e2e.bench.scale_fleet import Fleet, model_manifest
from e2e.bench.scale_floor import floor_seconds, read_state
from e2e.bench.scale_probes import (
    Process,
    cpu_seconds,
    failover_seconds,
    memory_mb,
    note,
    start_fleet,
    wait_for_rest,
)
from e2e.bench.scale_stage import ALL_CONTROLLERS, NAMESPACE, Api, Stage, for_each, open_stage
from e2e.cluster.shell import in_parallel, wait_until
from enginefleet.kube.kinds import INFERENCE_MODEL, POD, Kind

MODELS = 20
_STANDBY_SECONDS = 30  # to list the fleet, as one that has long been waiting would have
_SECRET = Kind("v1", "Secret", "secrets")


def measure(nodes: int = 1000, rest_seconds: float = 60) -> dict[str, float]:
    with open_stage(ALL_CONTROLLERS) as stage:
        tenth = _converge(stage, *start_fleet(stage, nodes // 10))
    with open_stage(ALL_CONTROLLERS) as stage:
        fleet, operator = start_fleet(stage, nodes)
        figures = _converge(stage, fleet, operator)
        state = read_state(stage.api)
        figures |= _rest_and_restart(stage, fleet, operator, rest_seconds)
    figures["scale_floor_s"] = floor_seconds(state)
    figures["scale_floor_ratio"] = figures["scale_converge_s"] / figures["scale_floor_s"]
    figures["scale_growth"] = figures["scale_cpu_s"] / tenth["scale_cpu_s"]
    return {key: round(value, 2) for key, value in figures.items()}


def _converge(stage: Stage, fleet: Fleet, operator: Process) -> dict[str, float]:
    """CPU time runs from the first model to the last write. Start-up is left out, since it would hide growth."""
    earlier_writes, cpu, started = len(stage.writes()), cpu_seconds(operator), time.time()
    models = [model_manifest(f"model-{index:02}", placement={"everywhere": True}) for index in range(MODELS)]
    for_each(lambda model: stage.api.create(INFERENCE_MODEL, model), models)
    wait_until("every label", lambda: fleet.is_labelled(MODELS), timeout=900)
    labelled = time.time()
    wait_for_rest(stage, fleet)
    writes = stage.writes()[earlier_writes:]
    figures = {
        "scale_converge_s": labelled - started,
        "scale_last_write_s": writes[-1].at.timestamp() - started,
        "scale_cpu_s": cpu_seconds(operator) - cpu,
        "scale_writes": len(writes),
    }
    note(f"{len(fleet.agents)} nodes converged, {figures}", operator, writes)
    return figures


def _rest_and_restart(stage: Stage, fleet: Fleet, first: Process, seconds: float) -> dict[str, float]:
    at_rest, resident = len(stage.writes()), memory_mb(first, "VmRSS")
    in_parallel(lambda: fleet.send_heartbeats(seconds), lambda: _add_foreign_objects(stage.api))
    grown, first_peak = memory_mb(first, "VmRSS") - resident, memory_mb(first, "VmHWM")
    before_restart = len(stage.writes())
    note("rested", first, stage.writes()[at_rest:])
    first.terminate()
    first.wait()
    second = stage.start_operator("second")
    wait_until("the new operator to lead", lambda: "now leads" in stage.log("second"))
    fleet.send_heartbeats(seconds)
    assert second.poll() is None, stage.log("second")
    assert fleet.is_labelled(MODELS)
    figures = {
        "scale_idle_writes": before_restart - at_rest,
        "restart_writes": len(stage.writes()) - before_restart,
        "foreign_objects_growth_mb": grown,
        "operator_restart_peak_mb": memory_mb(second, "VmHWM"),
        "operator_peak_mb": max(first_peak, memory_mb(second, "VmHWM")),
    }
    stage.start_operator("standby")
    time.sleep(_STANDBY_SECONDS)
    return figures | {"scale_failover_s": failover_seconds(stage, second, "model-00")}


def _add_foreign_objects(api: Api) -> None:
    """100 MB of Pods and 100 MB of Secrets."""
    container = {"name": "main", "image": "image.test/main", "args": ["x" * 200_000]}
    spec = {"schedulerName": "none", "containers": [container]}
    for index in range(500):
        metadata = {"namespace": NAMESPACE, "name": f"foreign-{index}"}
        api.create(POD, POD.manifest(metadata, spec=spec))
        api.create(_SECRET, _SECRET.manifest(metadata, stringData={"key": "x" * 200_000}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="?", default=1000, help="A tenth as many are run too, for growth.")
    parser.add_argument("--rest-seconds", type=float, default=60, help="How long writes are counted at rest.")
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
