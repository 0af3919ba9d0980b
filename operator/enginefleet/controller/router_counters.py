"""Asks a router pod about its requests."""

from contextlib import suppress

from enginefleet.controller.views.router import ADMIN_PORT, RouterCounters
from enginefleet.transfer.brief import ask

_SECONDS, _LARGEST_BYTES = 1.0, 16 << 10


def read(pod_ip: str) -> RouterCounters | None:
    with suppress(OSError, ValueError):
        return RouterCounters.model_validate_json(ask(pod_ip, ADMIN_PORT, "/counters", _SECONDS, _LARGEST_BYTES))
    return None


def has_callers(pod_ip: str, wait_seconds: float = 5) -> bool:
    """Returns as soon as a request is held, or the pod refuses to say."""
    with suppress(OSError, ValueError):
        return int(ask(pod_ip, ADMIN_PORT, f"/callers?{wait_seconds}", wait_seconds + _SECONDS, _LARGEST_BYTES)) > 0
    return False
