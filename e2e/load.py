"""Steady clients that count what fails. They never retry."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from e2e.fleet import Fleet, connect
from e2e.models import X

_PAUSE_SECONDS = 0.05
_HTTP_CONNECTION_SECONDS = 1  # as docs/operations.md advises: well within the drain
_LONGEST_RUN_SECONDS = 1200


@dataclass
class Tally:
    factors: Counter[float] = field(default_factory=Counter)
    """Answers, by the factor of the `times` model that gave them."""
    failures: list[str] = field(default_factory=list)


@contextmanager
def steady_load(
    fleet: Fleet, name: str, *, keep_alive: bool = False, pause: threading.Event | None = None
) -> Iterator[dict[str, Tally]]:
    """One gRPC client on one channel throughout, and one HTTP client that renews its connection, or keeps it.

    While `pause` is set, they send nothing and leave their connections open.
    """
    stop, deadline = threading.Event(), time.monotonic() + _LONGEST_RUN_SECONDS
    tallies = {"grpc": Tally(), "http": Tally()}
    addresses = {protocol: fleet.address(name, protocol) for protocol in tallies}

    def run(protocol: str, address: str, connection_seconds: float) -> None:
        while not stop.is_set() and time.monotonic() < deadline:
            renew_at = min(time.monotonic() + connection_seconds, deadline)
            with connect(address, protocol, name) as infer:
                while not stop.wait(_PAUSE_SECONDS) and time.monotonic() < renew_at:
                    if pause and pause.is_set():
                        continue
                    try:
                        tallies[protocol].factors[float(infer(X).as_numpy("y")[0, 0])] += 1
                    except Exception as error:
                        tallies[protocol].failures.append(f"{time.strftime('%X')} {error!r}")

    with addresses["grpc"] as grpc, addresses["http"] as http:
        clients = [
            threading.Thread(target=run, args=("grpc", grpc, _LONGEST_RUN_SECONDS)),
            threading.Thread(
                target=run, args=("http", http, _LONGEST_RUN_SECONDS if keep_alive else _HTTP_CONNECTION_SECONDS)
            ),
        ]
        for client in clients:
            client.start()
        try:
            yield tallies
        finally:
            stop.set()
            for client in clients:
                client.join()
