"""Requests that arrive at given moments, whether or not earlier ones were answered. None is retried."""

import asyncio
import json
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]})
_REQUEST = (
    f"POST /v2/models/model/infer HTTP/1.1\r\nHost: model\r\nConnection: close\r\n"
    f"Content-Length: {len(_BODY)}\r\n\r\n{_BODY}"
).encode()


class Call(NamedTuple):
    moment: float
    seconds: float
    """The time from the moment until the answer. It is infinite if the request failed or was refused."""


async def send(
    address: str, start: float, moments: Iterable[float], limit_seconds: float = math.inf, most_late: float = math.inf
) -> list[Call]:
    """Sends a request on a new connection at each moment, in seconds after `start` on the monotonic clock.

    Requests before `start` are a warm-up, and are not returned. Sending stops once more than `most_late` of the others
    have exceeded the limit. All are awaited, so no queue is left behind.
    """
    clock = asyncio.get_running_loop().time
    calls: list[Call] = []
    late = 0

    async def call(moment: float) -> None:
        nonlocal late
        seconds = clock() - start - moment if await _is_answered(address) else math.inf
        if moment >= 0:
            calls.append(Call(moment, seconds))
            late += seconds > limit_seconds

    async with asyncio.TaskGroup() as group:
        for moment in moments:
            await asyncio.sleep(start + moment - clock())
            if late > most_late:
                break
            group.create_task(call(moment))
    return sorted(calls)


async def _is_answered(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with suppress(OSError):
        async with asyncio.timeout(60):
            reader, writer = await asyncio.open_connection(host, int(port))
            try:
                writer.write(_REQUEST)
                return (await reader.readline()).split()[1:2] == [b"200"]
            finally:
                writer.close()
    return False
