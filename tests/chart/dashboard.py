"""The Grafana dashboard's queries, as Prometheus would receive them."""

import json
from pathlib import Path
from string import Template

DASHBOARD = Path(__file__).parents[2] / "charts/enginefleet/dashboards/enginefleet.json"
_EVERYTHING = {"namespace": ".*", "model": ".*", "__rate_interval": "1m"}


def queries() -> list[str]:
    """Every panel's queries, with each variable set to "All"."""
    panels = json.loads(DASHBOARD.read_text(encoding="utf-8"))["panels"]
    return [Template(target["expr"]).substitute(_EVERYTHING) for panel in panels for target in panel.get("targets", [])]
