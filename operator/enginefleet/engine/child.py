"""How a build or verification child starts and ends."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path

from enginefleet.diagnosis import Failure
from enginefleet.engine.task import Task

_PR_SET_NO_NEW_PRIVS = 38


def run_task(step: Callable[[Task, Path], None], explained_by_log: type[Exception]) -> None:
    # If the container runs out of memory, the kernel should take this process and leave the agent.
    Path("/proc/self/oom_score_adj").write_text("1000")
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    try:
        step(Task.model_validate_json(sys.stdin.read()), Path.cwd())
    except Failure as failure:
        sys.exit(f"enginefleet: {' '.join(str(failure).split())}")
    except explained_by_log as error:
        sys.exit(f"error: {error}")
    sys.stdout.flush()
    os._exit(0)  # the GPU is held for as long as the libraries take to unload
