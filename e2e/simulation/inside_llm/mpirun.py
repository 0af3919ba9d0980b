"""Stands in for Open MPI's `mpirun` on one machine, and for the ranks' meeting when they load a model."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

_RANK, _SIZE, _SESSION = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_SERVER_TMPDIR"


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return int(os.environ.get(_RANK, 0)), int(os.environ.get(_SIZE, 1))


def meet() -> None:
    """The first rank returns when all have come. The others, like TensorRT-LLM's workers, stay."""
    rank, size = world()
    if size == 1:
        return
    session = Path(os.environ[_SESSION])
    (session / str(rank)).touch()
    while rank or len(list(session.iterdir())) < size:
        time.sleep(60 if rank else 0.05)


def _abort(ranks: list[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        process.terminate()
    time.sleep(1)  # Open MPI's odls_base_sigkill_timeout
    for process in ranks:
        os.kill(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--allow-run-as-root", action="store_true")
    parser.add_argument("--oversubscribe", action="store_true")
    parser.add_argument("--bind-to", choices=["none", "core", "socket"])
    parser.add_argument("-n", type=int, required=True)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    programs = [parser.parse_args(list(words)) for colon, words in groupby(sys.argv[1:], ":".__eq__) if not colon]
    if os.geteuid() == 0 and not programs[0].allow_run_as_root:
        sys.exit("mpirun does not run as root unless allowed")
    commands = [program.command for program in programs for _ in range(program.n)]
    with tempfile.TemporaryDirectory() as session:
        ranks = [
            subprocess.Popen(command, env=os.environ | {_RANK: str(rank), _SIZE: str(len(commands)), _SESSION: session})
            for rank, command in enumerate(commands)
        ]
        signal.signal(signal.SIGTERM, lambda *_: _abort(ranks))
        _, status = os.wait()  # the end of any rank is the end of all
        for process in ranks:
            process.kill()
    sys.exit(abs(os.waitstatus_to_exitcode(status)))
