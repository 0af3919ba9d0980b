"""The table of pods, load and cost that `status` and `plan` both print."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from enginefleet.api.capacity import CapacityStatus, Usage


def figure(value: float) -> str:
    """Rounds to three significant digits, or to a whole number if that has more, and uses no exponent."""
    return f"{value:.0f}" if value >= 100 else f"{float(f'{value:.3g}'):.9f}".rstrip("0").rstrip(".")


def usage_table(rows: Sequence[tuple[str, Usage]], total: Usage) -> Table:
    """Builds the table, without the columns that no row has a figure for."""
    rows = [*rows, ("total", total)] if len(rows) != 1 else rows
    has_load = any(usage.requests_per_second is not None for _, usage in rows)
    columns: dict[str, Callable[[Usage], str]] = {
        "PODS": lambda usage: str(usage.pods),
        "LOAD/CAPACITY" if has_load else "CAPACITY": _load,
        "P99": lambda usage: _measured(usage.p99_ms, " ms"),
        "COST/HOUR": lambda usage: figure(usage.cost_per_hour),
        "COST/MILLION": lambda usage: _measured(usage.cost_per_million_requests),
    }
    table = Table(box=None, pad_edge=False)
    table.add_column("GPU CLASS", overflow="fold")
    columns = {title: cell for title, cell in columns.items() if any(cell(usage) for _, usage in rows)}
    for title in columns:
        table.add_column(title, justify="right", no_wrap=True)
    for name, usage in rows:
        table.add_row(Text(name), *(cell(usage) for cell in columns.values()))
    return table


def basis_notes(*, priced: bool, slowdown: float) -> Iterator[str]:
    """Yields what a reader must know to interpret the table."""
    if not priced:
        yield "Costs are in GPU hours, since no GPU has a price."
    if (factor := figure(slowdown)) != "1":
        yield f"Capacity allows for requests that take {factor} times as long as those timed."


def render_capacity(capacity: CapacityStatus) -> Iterator[RenderableType]:
    yield usage_table([(entry.name, entry) for entry in capacity.classes], capacity)
    yield from (Text(note, "dim") for note in basis_notes(priced=capacity.priced, slowdown=capacity.slowdown))
    if capacity.rows_per_request > 1:
        yield Text(f"Capacity allows for requests of {figure(capacity.rows_per_request)} rows.", "dim")
    for entry in capacity.classes:
        if entry.not_chosen:
            yield Text(f"{entry.name} is not chosen: {entry.not_chosen}", "dim")
    if step := capacity.last_step:
        yield Text(f"Last step, at {step.time.astimezone():%Y-%m-%d %H:%M:%S %Z}: {step.reason}: {step.message}", "dim")


def _load(usage: Usage) -> str:
    return f"{_measured(usage.requests_per_second, '/')}{figure(usage.capacity_per_second)} req/s"


def _measured(value: float | None, suffix: str = "") -> str:
    return "" if value is None else figure(value) + suffix
