"""The highest rate at which 99% of requests are answered in time, under an open-loop load."""

import asyncio
import json
import random
from contextlib import suppress

_TRIAL_SECONDS, _TRIALS = 10, 6
_BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]})
_REQUEST = (
    f"POST /v2/models/model/infer HTTP/1.1\r\nHost: model\r\nConnection: close\r\n"
    f"Content-Length: {len(_BODY)}\r\n\r\n{_BODY}"
).encode()


async def goodput(address: str, limit_seconds: float, low: float, high: float) -> float:
    """By bisection between two rates. Gives the highest that passed, which is 0 if none did."""
    best = 0.0
    for trial in range(_TRIALS):
        rate = (low + high) / 2
        if await _share_in_time(address, rate, limit_seconds, seed=trial) >= 0.99:
            best = low = rate
        else:
            high = rate
    return best


async def _share_in_time(address: str, rate: float, limit_seconds: float, seed: int) -> float:
    """Poisson arrivals of a known count, each on a new connection. All are awaited, so no queue is left behind."""
    clock, chance = asyncio.get_running_loop().time, random.Random(seed)
    start = clock() + 0.2

    async def is_in_time(due: float) -> bool:
        await asyncio.sleep(due - clock())
        return await _is_answered(address) and clock() - due <= limit_seconds

    moments = [start + chance.uniform(0, _TRIAL_SECONDS) for _ in range(round(rate * _TRIAL_SECONDS))]
    return sum(await asyncio.gather(*map(is_in_time, moments))) / len(moments)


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
