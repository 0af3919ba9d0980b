"""The Grafana dashboard's queries, as Prometheus would receive them."""

import json
import re
from pathlib import Path
from string import Template

DASHBOARD = Path(__file__).parents[2] / "charts/enginefleet/dashboards/enginefleet.json"
_EVERYTHING = {"namespace": ".*", "model": ".*", "__rate_interval": "1m"}
_OPTIONAL_PARTS = {
    "tokens": "_router_caller_|_router_unauthenticated_",
    "router": "_router_",
    "openai": "trtllm_",
    "autoscaling": "_load_requests_|_latency_p99_|_latency_target_|_last_scaling_|_cost_per_request",
}


def queries(part: str | None = None) -> list[str]:
    """Returns the queries of an optional part's panels, or of all others, with each variable set to "All"."""
    panels = json.loads(DASHBOARD.read_text(encoding="utf-8"))["panels"]
    found = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    return [Template(query).substitute(_EVERYTHING) for query in found if _part_of(query) == part]


def _part_of(query: str) -> str | None:
    return next((part for part, pattern in _OPTIONAL_PARTS.items() if re.search(pattern, query)), None)
