"""The table in which `status` puts a canary beside the release that serves."""

from rich.table import Table
from rich.text import Text

from enginefleet.api.model_status import CanaryStatus, ReleaseTraffic

_UNKNOWN = "-"


def canary_table(canary: CanaryStatus) -> Table:
    headings = ("RELEASE", "ROLE", "PODS", "SHARE", "REQUESTS", "ERRORS", "P50", "P99", "DIFFERENCE")
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.no_wrap = True
    for row in canary.releases:
        role, difference = ("canary", _difference(canary)) if row.release == canary.release else ("serving", "")
        requests = _UNKNOWN if row.requests is None else str(row.requests)
        latencies = (_UNKNOWN if ms is None else f"{ms:g} ms" for ms in (row.p50_ms, row.p99_ms))
        cells = (row.release, role, str(row.pods), f"{row.traffic_percent}%", requests, _errors(row), *latencies)
        table.add_row(*map(Text, (*cells, difference)))
    return table


def _errors(row: ReleaseTraffic) -> str:
    if row.errors is None:
        return _UNKNOWN
    return f"{row.errors} ({100 * row.errors / row.requests:.3g}%)" if row.errors and row.requests else str(row.errors)


def _difference(canary: CanaryStatus) -> str:
    if not (found := canary.difference) or found.smallest_limit is None:
        return "unknown"
    return "mismatch" if found.mismatch else f"{found.smallest_limit:g}{'+' * bool(found.not_compared)}"
