"""`python -m e2e.bench [serving|scale|diagnosis]` measures, and merges the figures into build/bench.json."""

import json
import sys

from e2e.bench import diagnosis, scale, serving
from e2e.cluster.shell import BUILD

PARTS = {"serving": serving.measure, "scale": scale.measure, "diagnosis": diagnosis.measure}
TARGETS = {
    "cold_ratio": 1.5,
    "replica_ratio": 1.2,
    "builds_per_class": 1,
    "rollout_failed_requests": 0,
    "agent_idle_mb": 120,
    "scale_floor_ratio": 3,
    "scale_growth": 12,
    "operator_peak_mb": 260,
    "idle_writes": 0,
    "restart_writes": 0,
    "failover_s": 30,
    "diagnose_peak_mb": 200,
}

if __name__ == "__main__":
    path = BUILD / "bench.json"
    figures = json.loads(path.read_text()) if sys.argv[1:] and path.exists() else {}
    for part in sys.argv[1:] or PARTS:
        figures |= PARTS[part]()
        path.write_text(json.dumps(figures, indent=2) + "\n")
    missed = [key for key, limit in TARGETS.items() if figures.get(key, 0) > limit]
    for key, value in figures.items():
        target = f"at most {TARGETS[key]}" if key in TARGETS else ""
        print(f"{key:34}{value:>10.4g}  {target}{'  MISSED' if key in missed else ''}")
    sys.exit(bool(missed))
