"""Steady clients that count what fails. They never retry."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import requests

from e2e.harness.fleet import ANONYMOUS, Credentials, Fleet, connect
from e2e.models.tiny import X_AS_JSON, X

_LONGEST_RUN_SECONDS = 1200


@dataclass
class Tally:
    factors: Counter[float] = field(default_factory=Counter)
    """Answers, by the factor of the `times` model that gave them."""
    failures: list[str] = field(default_factory=list)


@contextmanager
def _triton_client(address: str, protocol: str, name: str, credentials: Credentials) -> Iterator[Callable[[], float]]:
    with connect(address, protocol, name, credentials) as infer:
        yield lambda: float(infer(X).as_numpy("y")[0, 0])


@contextmanager
def _requests_session(
    address: str, _protocol: str, name: str, credentials: Credentials
) -> Iterator[Callable[[], float]]:
    def infer() -> float:
        url, trusted = f"{credentials.scheme}://{address}/v2/models/{name}/infer", credentials.authority or True
        answer = session.post(url, json=X_AS_JSON, headers=credentials.headers, verify=trusted, timeout=30)
        answer.raise_for_status()
        return answer.json()["outputs"][0]["data"][0]

    with requests.Session() as session:
        yield infer


_CLIENTS = {"grpc": ("grpc", _triton_client), "http": ("http", _triton_client), "session": ("http", _requests_session)}


@contextmanager
def steady_load(
    fleet: Fleet,
    name: str,
    *,
    reconnects: bool = False,
    pause: threading.Event | None = None,
    every_seconds: float = 0.05,
    credentials: Credentials = ANONYMOUS,
) -> Iterator[dict[str, Tally]]:
    """Triton's gRPC and HTTP clients and a `requests.Session`, each on a connection that it keeps.

    With `reconnects`, HTTP connections last a second, as they must where there is no router. While `pause` is set, the
    clients send nothing and leave their connections open.
    """
    stop, deadline = threading.Event(), time.monotonic() + _LONGEST_RUN_SECONDS
    tallies = {client: Tally() for client in _CLIENTS}

    def run(client: str, address: str) -> None:
        protocol, connected = _CLIENTS[client]
        while not stop.is_set() and time.monotonic() < deadline:
            renew_at = time.monotonic() + 1 if reconnects and protocol == "http" else deadline
            with connected(address, protocol, name, credentials) as infer:
                while not stop.wait(every_seconds) and time.monotonic() < renew_at:
                    if pause and pause.is_set():
                        continue
                    try:
                        tallies[client].factors[infer()] += 1
                    except Exception as error:
                        tallies[client].failures.append(f"{time.strftime('%X')} {type(error).__name__}: {error}")

    with ExitStack() as stack:
        for client, (protocol, _) in _CLIENTS.items():
            address = stack.enter_context(fleet.address(name, protocol))
            (thread := threading.Thread(target=run, args=(client, address))).start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        yield tallies
