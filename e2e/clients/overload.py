"""Clients that send at a fixed rate, whatever the answers. They keep their connections, and never retry."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from e2e.models.tiny import X_AS_JSON, X


@dataclass(frozen=True)
class Outcome:
    began: float
    ended: float
    """Both in seconds since the first request."""
    status: str
    """As HTTP would say it. `UNAVAILABLE` is 503 only with the router's own words."""


async def over_http(address: str, rate: float, seconds: float) -> list[Outcome]:
    async def send() -> str:
        try:
            async with session.post(f"http://{address}/v2/models/model/infer", json=X_AS_JSON) as answer:
                await answer.read()
                return str(answer.status)
        except aiohttp.ClientError as error:
            return repr(error)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await _at_rate(send, rate, seconds)


async def over_grpc(address: str, rate: float, seconds: float) -> list[Outcome]:
    """On one channel."""

    async def send() -> str:
        try:
            await client.infer("model", [InferInput("x", list(X["x"].shape), "FP32").set_data_from_numpy(X["x"])])
        except InferenceServerException as error:
            return "503" if "no pod could take the request in time" in error.message() else str(error)
        return "200"

    async with InferenceServerClient(address) as client:
        return await _at_rate(send, rate, seconds)


async def _at_rate(send: Callable[[], Awaitable[str]], rate: float, seconds: float) -> list[Outcome]:
    start = time.monotonic()

    async def one(due: float) -> Outcome:
        await asyncio.sleep(due)
        began, status = time.monotonic() - start, await send()
        return Outcome(began, time.monotonic() - start, status)

    return await asyncio.gather(*(one(number / rate) for number in range(round(rate * seconds))))
