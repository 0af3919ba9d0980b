"""The real operator against a real API server, with 20 models on simulated nodes: `python -m e2e.bench.scale`."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from e2e.bench.scale_fleet import Fleet, model_manifest
from e2e.bench.scale_floor import floor_seconds, read_state
from e2e.bench.scale_stage import NAMESPACE, Api, Stage, for_each, open_stage
from e2e.cluster.shell import in_parallel, wait_until
from enginefleet.kube.kinds import DISRUPTION_BUDGET, INFERENCE_MODEL, POD, Kind

MODELS = 20
_QUIET_SECONDS = 5
_STANDBY_SECONDS = 30  # to list the fleet, as one that has long been waiting would have
_SECRET = Kind("v1", "Secret", "secrets")


def measure(nodes: int = 1000, rest_seconds: float = 60) -> dict[str, float]:
    with open_stage() as stage:
        tenth = _converge(stage, *_prepare(stage, nodes // 10))
    with open_stage() as stage:
        fleet, operator = _prepare(stage, nodes)
        figures = _converge(stage, fleet, operator)
        state = read_state(stage.api)
        figures |= _rest_and_restart(stage, fleet, operator, rest_seconds)
    figures["scale_floor_s"] = floor_seconds(state)
    figures["scale_floor_ratio"] = figures["scale_converge_s"] / figures["scale_floor_s"]
    figures["scale_growth"] = figures["scale_cpu_s"] / tenth["scale_cpu_s"]
    return {key: round(value, 2) for key, value in figures.items()}


def _prepare(stage: Stage, nodes: int) -> tuple[Fleet, subprocess.Popen[bytes]]:
    fleet = Fleet(stage.api, nodes)
    fleet.start()
    operator = stage.start_operator("first")
    wait_until("the operator's first writes", stage.writes)
    _wait_for_quiet(stage)
    return fleet, operator


def _converge(stage: Stage, fleet: Fleet, operator: subprocess.Popen[bytes]) -> dict[str, float]:
    """CPU time runs from the first model to the last write. Start-up is left out, since it would hide growth."""
    earlier_writes, cpu, started = len(stage.writes()), _cpu_seconds(operator), time.time()
    for_each(lambda index: stage.api.create(INFERENCE_MODEL, model_manifest(f"model-{index:02}")), range(MODELS))
    wait_until("every label", lambda: fleet.is_labelled(MODELS), timeout=900)
    labelled = time.time()
    wait_until("every model", lambda: _are_ready(stage.api))
    _wait_for_quiet(stage)
    writes = stage.writes()[earlier_writes:]
    figures = {
        "scale_converge_s": labelled - started,
        "scale_last_write_s": writes[-1].at.timestamp() - started,
        "scale_cpu_s": _cpu_seconds(operator) - cpu,
        "scale_writes": len(writes),
    }
    by_resource = dict(Counter(write.resource for write in writes))
    print(len(fleet.agents), "nodes:", figures, by_resource, _memory_mb(operator, "VmHWM"), "MB", file=sys.stderr)
    return figures


def _rest_and_restart(stage: Stage, fleet: Fleet, first: subprocess.Popen[bytes], seconds: float) -> dict[str, float]:
    at_rest, resident = len(stage.writes()), _memory_mb(first, "VmRSS")
    in_parallel(lambda: fleet.send_heartbeats(seconds), lambda: _add_foreign_objects(stage.api))
    grown, first_peak = _memory_mb(first, "VmRSS") - resident, _memory_mb(first, "VmHWM")
    before_restart = len(stage.writes())
    first.terminate()
    first.wait()
    second = stage.start_operator("second")
    wait_until("the new operator to lead", lambda: "now leads" in stage.log("second"))
    fleet.send_heartbeats(seconds)
    assert second.poll() is None, stage.log("second")
    assert fleet.is_labelled(MODELS)
    figures = {
        "idle_writes": before_restart - at_rest,
        "restart_writes": len(stage.writes()) - before_restart,
        "foreign_objects_growth_mb": grown,
        "operator_restart_peak_mb": _memory_mb(second, "VmHWM"),
        "operator_peak_mb": max(first_peak, _memory_mb(second, "VmHWM")),
    }
    return figures | {"failover_s": _failover_seconds(stage, second)}


def _failover_seconds(stage: Stage, leader: subprocess.Popen[bytes]) -> float:
    """From the leader's death to its standby's first repair."""
    stage.start_operator("standby")
    time.sleep(_STANDBY_SECONDS)
    started = time.monotonic()
    leader.kill()
    stage.api.delete(DISRUPTION_BUDGET, NAMESPACE, "model-00")
    wait_until("the repair", lambda: len(stage.api.get(DISRUPTION_BUDGET)["items"]) == MODELS)
    return time.monotonic() - started


def _add_foreign_objects(api: Api) -> None:
    """100 MB of Pods and 100 MB of Secrets."""
    spec = {"containers": [{"name": "main", "image": "image.test/main", "args": ["x" * 200_000]}]}
    for index in range(500):
        metadata = {"namespace": NAMESPACE, "name": f"foreign-{index}"}
        api.create(POD, POD.manifest(metadata, spec=spec))
        api.create(_SECRET, _SECRET.manifest(metadata, stringData={"key": "x" * 200_000}))


def _are_ready(api: Api) -> bool:
    return all(model.get("status", {}).get("state") == "Ready" for model in api.get(INFERENCE_MODEL)["items"])


def _wait_for_quiet(stage: Stage) -> None:
    def is_quiet() -> bool:
        time.sleep(1)
        return time.time() - stage.writes()[-1].at.timestamp() > _QUIET_SECONDS

    wait_until("the operator to come to rest", is_quiet, timeout=600)


def _cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def _memory_mb(process: subprocess.Popen[bytes], field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="?", default=1000, help="A tenth as many are run too, for growth.")
    parser.add_argument("--rest-seconds", type=float, default=60, help="How long writes are counted at rest.")
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
