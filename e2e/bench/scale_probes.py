"""Measures an operator process, and decides when it is at rest. Both fleet benchmarks use it."""

import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil

from e2e.bench.scale_fleet import Fleet
from e2e.bench.scale_stage import NAMESPACE, GoneError, Stage, Write
from e2e.cluster.shell import wait_until
from enginefleet.kube.kinds import DISRUPTION_BUDGET

Process = subprocess.Popen[bytes]

_QUIET_SECONDS = 5


def start_fleet(stage: Stage, nodes: int) -> tuple[Fleet, Process]:
    """Starts the nodes and an operator, and waits until it has labelled them. There is no model yet."""
    fleet = Fleet(stage.api, nodes)
    fleet.start()
    operator = stage.start_operator("first")
    note(f"{nodes} nodes joined", operator)
    wait_for_rest(stage, fleet)
    note("labelled", operator, stage.writes())
    return fleet, operator


def wait_for_rest(stage: Stage, fleet: Fleet) -> None:
    """Waits until the fleet is settled and the writes stop. Silence alone may just be an operator that is planning."""

    def is_at_rest() -> bool:
        return fleet.is_settled() and time.time() - stage.writes()[-1].at.timestamp() > _QUIET_SECONDS

    wait_until("the operator to come to rest", is_at_rest, timeout=1800)


def failover_seconds(stage: Stage, leader: Process, model: str) -> float:
    """Kills the leader, and returns the seconds until its standby's first repair."""
    started = time.monotonic()
    leader.kill()
    provoke_repair(stage, model)
    return time.monotonic() - started


def provoke_repair(stage: Stage, model: str) -> None:
    """Deletes the model's PodDisruptionBudget, and waits until it is back."""

    def is_mended() -> bool:
        try:
            return bool(stage.api.get(DISRUPTION_BUDGET, NAMESPACE, model))
        except GoneError:
            return False

    stage.api.delete(DISRUPTION_BUDGET, NAMESPACE, model)
    wait_until("the repair", is_mended, timeout=300)


def cpu_seconds(process: Process) -> float:
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def memory_mb(process: Process, field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def note(step: str, operator: Process, writes: Sequence[Write] = ()) -> None:
    """Prints progress, with the figures that help to explain a missed target."""
    cost = f"{cpu_seconds(operator):.1f} s of CPU so far, peak {memory_mb(operator, 'VmHWM'):.0f} MB"
    by_resource = dict(Counter(write.resource for write in writes))
    print(f"{time.strftime('%T')} {step}: {cost}, writes {by_resource}", file=sys.stderr)
