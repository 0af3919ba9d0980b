"""The entry point that every build and verification subprocess shares: it reads the task and reports a failure."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from enginefleet.api.schema import Schema
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import Task

FAILURE_FILE = "failure.json"
_PR_SET_NO_NEW_PRIVS = 38


class StepFailure(Schema):
    """The content of FAILURE_FILE, written when a step knows why it failed. Otherwise the cause is in its log."""

    reason: Reason
    message: str
    evidence: list[str]


def run_task(step: Callable[[Task, Path], None], explained_by_log: type[Exception]) -> None:
    """Runs a step on the task from standard input, and exits.

    `explained_by_log` is the exception whose cause TensorRT or Triton has already logged.
    """
    # If the container runs out of memory, the kernel should kill this process and not the agent.
    Path("/proc/self/oom_score_adj").write_text("1000")
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    try:
        step(Task.model_validate_json(sys.stdin.read()), Path.cwd())
    except Failure as failure:
        message = " ".join(failure.message.encode(errors="replace").decode().split())
        line = f"enginefleet: {failure.reason}: {message}"
        result = StepFailure(reason=failure.reason, message=message, evidence=list(failure.evidence) or [line])
        with suppress(OSError):
            Path(FAILURE_FILE).write_text(result.model_dump_json(), encoding="utf-8")
        sys.exit(line)
    except explained_by_log as error:
        sys.exit(f"error: {error}")
    sys.stdout.flush()
    os._exit(0)  # a normal exit would hold the GPU until the libraries have unloaded
