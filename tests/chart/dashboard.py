"""The Grafana dashboard's queries, as Prometheus would receive them."""

import json
from pathlib import Path
from string import Template

DASHBOARD = Path(__file__).parents[2] / "charts/enginefleet/dashboards/enginefleet.json"
_EVERYTHING = {"namespace": ".*", "model": ".*", "__rate_interval": "1m"}


def queries(*, of_router: bool = False) -> list[str]:
    """Those of the router's panels or of all others, with each variable set to "All"."""
    panels = json.loads(DASHBOARD.read_text(encoding="utf-8"))["panels"]
    found = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    return [Template(query).substitute(_EVERYTHING) for query in found if ("_router_" in query) == of_router]
