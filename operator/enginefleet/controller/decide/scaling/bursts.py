"""Keeps the capacity for bursts that come back, so that the mix does not shrink in each pause between them."""

from datetime import datetime, timedelta

from enginefleet.api.capacity import ScalingRecord
from enginefleet.controller.decide.scaling.load import peak_rate
from enginefleet.controller.views.router import RouterLoad

_WINDOWS, _FACTOR = 4, 2


def with_bursts(record: ScalingRecord, load: RouterLoad | None, window: timedelta, now: datetime) -> ScalingRecord:
    """Sets `burst_at` when a burst has undone a shrink, and renews it for as long as such bursts recur."""
    if not load:
        return record
    peak = peak_rate(load.arrivals, load.span_seconds)
    is_burst = peak > _FACTOR * load.mean_rate and peak > record.outgrown / _FACTOR
    if record.burst_at and now - record.burst_at < _WINDOWS * window:
        return record.replace(burst_at=now) if is_burst and now - record.burst_at >= window else record
    shrunk, grown = record.shrunk_at, record.grown_at
    is_undone = shrunk and grown and shrunk < grown and now - shrunk < _WINDOWS * window
    return record.replace(burst_at=now if is_burst and is_undone else None)
