"""The trials of a search, as `status --tuning` and `build` print them."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from enginefleet.api.calibration import Loss
from enginefleet.api.tuning import ClassTuning, Trial
from enginefleet.cli.capacity_table import figure


def trial_table(trials: Sequence[Trial]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("SETTING")
    for title in ("SPEED", "P99", "ERROR", "MEMORY"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("VERDICT")
    for trial in trials:
        cells = (
            str(trial.setting),
            "" if trial.requests_per_second is None else f"{figure(trial.requests_per_second)} req/s",
            "" if trial.p99_ms is None else f"{figure(trial.p99_ms)} ms",
            _error(trial.loss) if trial.loss else "",
            "" if trial.memory_mib is None else f"{trial.memory_mib} MiB",
            trial.verdict,
        )
        table.add_row(*map(Text, cells))
    return table


def render_tuning(classes: Sequence[ClassTuning], *, with_trials: bool) -> Iterator[RenderableType]:
    for entry in classes:
        yield Text(f"\n{tuning_line(entry)}", "bold") if with_trials else Text(tuning_line(entry), "dim")
        if with_trials and entry.progress.trials:
            yield trial_table(entry.progress.trials)


def tuning_line(entry: ClassTuning) -> str:
    return f"Tuning of {entry.name}: {entry.state}" + f": {entry.message}" * bool(entry.message)


def _error(loss: Loss) -> str:
    parts = [f"{loss.relative_error:.1e}"]
    if loss.cosine is not None:
        parts.append(f"cosine {loss.cosine:.4f}")
    if loss.top_class_agreement is not None:
        parts.append(f"top class {loss.top_class_agreement:.1%}")
    return ", ".join(parts)
