"""`python -m e2e.bench [PART...] [--trace FILE:COLUMN]` measures, and merges the figures into build/bench.json."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial

from e2e.bench import diagnosis, fleet, prepare, router, scale, serving, sharing, sources, traffic, tuning
from e2e.bench.autoscale import contest, traces
from e2e.cluster.shell import BUILD

PARTS = {
    "serving": serving.measure,
    "traffic": traffic.measure,
    "router": router.measure,
    "autoscale": contest.measure,
    "sharing": sharing.measure,
    "tuning": tuning.measure,
    "repository": sources.measure_rebuilds,
    "fetch": sources.measure_fetch,
    "scale": scale.measure,
    "fleet": fleet.measure,
    "prepare": prepare.measure,
    "diagnosis": diagnosis.measure,
}
TARGETS = {
    "cold_ratio": 1.5,
    "cold_one_process_ratio": 1.5,
    "replica_ratio": 1.2,
    "builds_per_class": 1,
    "rollout_failed_requests": 0,
    "router_added_ms": 1,
    "router_failed_requests": 0,
    "wake_ratio": 1.5,
    "autoscale_cost_ratio": 1.3,
    "autoscale_hpa_cost_ratio": 0.8,
    "autoscale_step_ratio": 2,
    "sharing_gpu_ratio": 1.25,
    "sharing_failed_requests": 0,
    "tuning_trials_share": 0.25,
    "repository_rebuilds": 0,
    "fetch_ratio": 1.5,
    "agent_idle_mb": 120,
    "scale_floor_ratio": 2,
    "scale_growth": 12,
    "operator_peak_mb": 260,
    "idle_writes": 0,
    "restart_writes": 0,
    "failover_s": 20,
    "fleet_peak_mb": 350,
    "fleet_edit_growth": 1.5,
    "fleet_idle_cpu_percent": 10,
    "prepare_memory_ratio": 3,
    "prepare_growth": 15,
    "diagnose_peak_mb": 200,
}
FLOORS = {
    "router_goodput_share": 0.9,
    "router_gain": 2.5,
    "overload_goodput_share": 0.9,
    "autoscale_on_time": 0.99,
    "tuning_share": 0.95,
}
_SMOOTH_RISE = 0.25


def _worse_of_both_fleets(figures: dict[str, float]) -> dict[str, float]:
    both = {key: (f"scale_{key}", f"fleet_{key}") for key in ("idle_writes", "failover_s")}
    measured = {key: [figures[name] for name in names if name in figures] for key, names in both.items()}
    return {key: max(values) for key, values in measured.items() if values}


def verdicts(figures: dict[str, float]) -> dict[str, tuple[str, bool]]:
    """Returns the target of each figure that has one, and whether it is missed."""
    found = {key: (f"at most {limit}", figures[key] > limit) for key, limit in TARGETS.items() if key in figures}
    found |= {key: (f"at least {floor}", figures[key] < floor) for key, floor in FLOORS.items() if key in figures}
    if figures.get("autoscale_largest_rise", 0) > _SMOOTH_RISE:  # no autoscaler sees a burst coming
        del found["autoscale_on_time"], found["autoscale_cost_ratio"]
    return found


def _chosen_parts() -> dict[str, Callable[[], dict[str, float]]]:
    parser = argparse.ArgumentParser(prog="python -m e2e.bench")
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--trace", metavar="FILE:COLUMN", help="requests in each second, for autoscale")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}, only {', '.join(PARTS)}")
    parts = {part: PARTS[part] for part in arguments.parts}
    if arguments.trace:
        if "autoscale" not in parts:
            parser.error("only the part autoscale takes a trace")
        try:
            parts["autoscale"] = partial(contest.measure, traces.read(arguments.trace))
        except traces.TraceError as error:
            parser.error(str(error))
    return parts


if __name__ == "__main__":
    parts, path = _chosen_parts(), BUILD / "bench.json"
    figures = json.loads(path.read_text()) if parts.keys() != PARTS.keys() and path.exists() else {}
    if "autoscale" in parts:  # the stored ones may be of another trace
        figures = {key: value for key, value in figures.items() if not key.startswith("autoscale_")}
    for measure in parts.values():
        figures |= measure()
        figures |= _worse_of_both_fleets(figures)
        path.write_text(json.dumps(figures, indent=2) + "\n")
    judged = verdicts(figures)
    for key, value in figures.items():
        target, is_missed = judged.get(key, ("", False))
        print(f"{key:34}{value:>10.4g}  {target}{'  MISSED' if is_missed else ''}")
    sys.exit(any(is_missed for _, is_missed in judged.values()))
