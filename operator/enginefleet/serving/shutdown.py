"""Stops a server gracefully, so that it finishes the requests that it has."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from enginefleet.serving.command import WORKER_FLAG

_GRACE_SECONDS = 5


def forward_signal(server: "subprocess.Popen[bytes]", ranks: int, number: int) -> None:
    """Sends a signal to the server.

    mpirun kills its ranks a second after a signal, so it gets one only when the first rank has ended by itself.
    """
    if ranks > 1 and (leader := _leader(server.pid)):
        threading.Thread(target=_leader_first, args=(leader, server, number), daemon=True).start()
    else:
        server.send_signal(number)


def stop_or_kill(server: "subprocess.Popen[bytes]", ranks: int) -> None:
    """Sends SIGTERM, and SIGKILL after a grace period, for a server whose GPU work may never end."""
    forward_signal(server, ranks, signal.SIGTERM)
    killer = threading.Timer(_GRACE_SECONDS, server.kill)
    killer.daemon = True
    killer.start()


def _leader(mpirun: int) -> int | None:
    """Returns the process ID of the rank that answers clients."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            if parent == mpirun and WORKER_FLAG.encode() not in (process / "cmdline").read_bytes():
                return int(process.name)
    return None


def _leader_first(leader: int, mpirun: "subprocess.Popen[bytes]", number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(leader, number)
        while True:
            time.sleep(0.1)
            os.kill(leader, 0)
    mpirun.send_signal(number)
