"""A kubelet's port-forward, as the API server relays it: a WebSocket with a data and an error channel.

It also serves containers' logs.
"""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial

from aiohttp import web

from tests.servers.authority import PrivateAuthority

_DATA, _ERROR = b"\0", b"\1"


async def _log(logs: dict[str, list[str]], request: web.Request) -> web.StreamResponse:
    query, name = request.query, "{pod}/{container}".format(**request.match_info)
    if (lines := logs.get(name + "/previous" * ("previous" in query))) is None:
        return web.Response(status=400, text=f"container {name} is not available")
    await (response := web.StreamResponse()).prepare(request)
    at = max(len(lines) - int(query.get("tailLines", len(lines))), 0)
    since = datetime.fromisoformat(query.get("sinceTime", "2000-01-01T00:00:00Z"))
    for _ in range(50 if "follow" in query else 1):
        if not request.transport:
            break
        new, at = lines[at:], len(lines)
        for stamp, text in (line.split(" ", 1) for line in new):
            if datetime.fromisoformat(stamp) >= since:
                await response.write(f"{f'{stamp} ' * ('timestamps' in query)}{text}\n".encode())
        await asyncio.sleep(0.02 * ("follow" in query))
    return response


@contextmanager
def kubelet(listening: dict[tuple[str, int], int], logs: dict[str, list[str]] | None = None) -> Iterator[int]:
    """Gives the kubelet's own port.

    `listening` maps a pod's name and port to a port on loopback. `logs` has the lines of `POD/CONTAINER`, or of
    `POD/CONTAINER/previous`, each after its time. A stream that follows a log is cut each second, as a proxy may.
    """

    async def forward(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"], max_msg_size=0)
        await socket.prepare(request)
        port = int(request.query["port"])
        for channel in (_DATA, _ERROR):
            await socket.send_bytes(channel + port.to_bytes(2, "little"))
        if not (local := listening.get((request.match_info["pod"], port))):
            await socket.send_bytes(_ERROR + f"error forwarding port {port}: connection refused".encode())
            return socket
        reader, writer = await asyncio.open_connection("127.0.0.1", local)

        async def answer() -> None:
            while chunk := await reader.read(32768):
                await socket.send_bytes(_DATA + chunk)
            await socket.close()

        answering = asyncio.create_task(answer())
        async for message in socket:
            writer.write(message.data[1:])
        writer.close()
        await answering
        return socket

    application = web.Application()
    application.router.add_get("/portForward/{namespace}/{pod}", forward)
    application.router.add_get(
        "/containerLogs/{namespace}/{pod}/{container}", partial(_log, {} if logs is None else logs)
    )
    loop, runner = asyncio.new_event_loop(), web.AppRunner(application, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    tls = PrivateAuthority("127.0.0.1").server_context("127.0.0.1")
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield runner.addresses[0][1]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
