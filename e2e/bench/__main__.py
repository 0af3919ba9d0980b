"""`python -m e2e.bench [PART...]` measures, and merges the figures into build/bench.json."""

import json
import sys

from e2e.bench import diagnosis, fleet, prepare, router, scale, serving, sources, traffic
from e2e.cluster.shell import BUILD

PARTS = {
    "serving": serving.measure,
    "traffic": traffic.measure,
    "router": router.measure,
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
FLOORS = {"router_goodput_share": 0.9, "router_gain": 2.5, "overload_goodput_share": 0.9}


def _worse_of_both_fleets(figures: dict[str, float]) -> dict[str, float]:
    both = {key: (f"scale_{key}", f"fleet_{key}") for key in ("idle_writes", "failover_s")}
    measured = {key: [figures[name] for name in names if name in figures] for key, names in both.items()}
    return {key: max(values) for key, values in measured.items() if values}


if __name__ == "__main__":
    path = BUILD / "bench.json"
    figures = json.loads(path.read_text()) if sys.argv[1:] and path.exists() else {}
    for part in sys.argv[1:] or PARTS:
        figures |= PARTS[part]()
        figures |= _worse_of_both_fleets(figures)
        path.write_text(json.dumps(figures, indent=2) + "\n")
    missed = [key for key, limit in TARGETS.items() if figures.get(key, 0) > limit]
    missed += [key for key, floor in FLOORS.items() if figures.get(key, floor) < floor]
    for key, value in figures.items():
        target = f"at most {TARGETS[key]}" if key in TARGETS else f"at least {FLOORS[key]}" if key in FLOORS else ""
        print(f"{key:34}{value:>10.4g}  {target}{'  MISSED' if key in missed else ''}")
    sys.exit(bool(missed))
