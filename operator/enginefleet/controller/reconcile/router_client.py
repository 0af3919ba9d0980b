"""Reads a router pod's request counters, and waits for it to need more pods."""

import asyncio
from contextlib import closing, suppress

from enginefleet.controller.views.router import ADMIN_PORT, RouterCounters
from enginefleet.transfer.pod_http import get_from_pod

_TIMEOUT_SECONDS, _MAX_RESPONSE_BYTES = 1.0, 128 << 10


def read(pod_ip: str) -> RouterCounters | None:
    with suppress(OSError, ValueError):
        return RouterCounters.model_validate_json(
            get_from_pod(pod_ip, ADMIN_PORT, "/counters", _TIMEOUT_SECONDS, _MAX_RESPONSE_BYTES)
        )
    return None


async def has_callers(pod_ip: str, wait_seconds: float = 20) -> bool:
    """Long-polls the router. Returns True once it holds a request or its load rises, and otherwise False."""
    with suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):
        async with asyncio.timeout(wait_seconds + _TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(pod_ip, ADMIN_PORT, limit=_MAX_RESPONSE_BYTES)
            with closing(writer):
                writer.write(f"GET /callers?{wait_seconds} HTTP/1.0\r\n\r\n".encode())
                await reader.readuntil(b"\r\n\r\n")
                return int(await reader.read(_MAX_RESPONSE_BYTES)) > 0
    return False
