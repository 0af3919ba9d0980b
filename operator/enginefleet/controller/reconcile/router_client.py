"""Asks a router pod about its requests."""

import asyncio
from contextlib import closing, suppress

from enginefleet.controller.views.router import ADMIN_PORT, RouterCounters
from enginefleet.transfer.pod_http import get_from_pod

_SECONDS, _LARGEST_BYTES = 1.0, 16 << 10


def read(pod_ip: str) -> RouterCounters | None:
    with suppress(OSError, ValueError):
        return RouterCounters.model_validate_json(
            get_from_pod(pod_ip, ADMIN_PORT, "/counters", _SECONDS, _LARGEST_BYTES)
        )
    return None


async def has_callers(pod_ip: str, wait_seconds: float = 20) -> bool:
    """Returns as soon as a request is held, or the pod refuses to say."""
    with suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):
        async with asyncio.timeout(wait_seconds + _SECONDS):
            reader, writer = await asyncio.open_connection(pod_ip, ADMIN_PORT, limit=_LARGEST_BYTES)
            with closing(writer):
                writer.write(f"GET /callers?{wait_seconds} HTTP/1.0\r\n\r\n".encode())
                await reader.readuntil(b"\r\n\r\n")
                return int(await reader.read(_LARGEST_BYTES)) > 0
    return False
