"""Runs one step in an unprivileged, isolated subprocess that sees only its own GPUs. A crash there spares the agent."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil
from pydantic import ValidationError

from enginefleet.agent.sandbox.environment import gpu_groups, subprocess_environment
from enginefleet.agent.sandbox.host_memory import used_bytes
from enginefleet.agent.sandbox.isolation import isolated
from enginefleet.agent.sandbox.results import read_result
from enginefleet.agent.watchdog import CancelledError
from enginefleet.api.names import UNPRIVILEGED_ID
from enginefleet.diagnosis import Failure, Reason, diagnose
from enginefleet.engine.step import FAILURE_FILE, StepFailure
from enginefleet.engine.task import SUBJECT_FILE, Task, parse_progress

LOG_LIMIT_BYTES = 16 << 20
_KEPT_LAST_LINES, _LONGEST_LINE, _LONGEST_EVIDENCE = 200, 8192, 600
_PR_SET_CHILD_SUBREAPER = 36
_NODE_RESERVE_BYTES = 512 << 20  # above the kubelet's default, at which it starts to evict pods


@dataclass(frozen=True)
class SandboxedProcess:
    """A started subprocess that waits for its task, and its working directory."""

    directory: Path
    _run: Callable[[Task, int | None], None]

    def run(self, task: Task, timeout_seconds: int | None = None) -> None:
        """Runs the task. It returns if the exit status is 0, whatever was printed, and otherwise raises the cause.

        `timeout_seconds` can lower the sandbox's time limit.
        """
        self._run(task, timeout_seconds)


@dataclass(frozen=True)
class Sandbox:
    """Starts and supervises one job's subprocesses, within its time and memory limits."""

    gpu_uuids: Sequence[str]
    timeout_seconds: int
    memory_limit_bytes: int | None
    """The container's memory limit. A task may have a lower one."""
    log: Path
    cancelled: threading.Event
    on_progress: Callable[[int, str], None]
    isolate: bool = True
    _pids: set[int] = field(default_factory=set, init=False)

    @contextmanager
    def prepare(self, module: str, directory: Path) -> Iterator[SandboxedProcess]:
        """Starts a subprocess ahead of its task, so that it loads its libraries in the meantime."""
        with self._start(module, directory) as process:
            self._pids.add(process.pid)
            try:
                yield SandboxedProcess(directory, partial(self._run, process, directory))
            finally:
                if process.returncode is None:  # it never got a task
                    self._kill(process)

    def _run(self, process: subprocess.Popen[str], directory: Path, task: Task, timeout_seconds: int | None) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        _chown_to_sandbox(*directory.iterdir())
        limit = min(filter(None, [task.memory_limit_bytes, self.memory_limit_bytes]), default=None)
        seconds = min(timeout_seconds or self.timeout_seconds, self.timeout_seconds)
        with self.log.open("a+", errors="replace") as log:
            start = log.tell()
            reader = threading.Thread(target=self._copy_log, args=(process.stdout, log), daemon=True)
            reader.start()
            try:
                with suppress(BrokenPipeError), process.stdin:
                    limited = task.replace(timeout_seconds=seconds, memory_limit_bytes=limit)
                    process.stdin.write(limited.model_dump_json(by_alias=True))
                self._supervise(process, limit, seconds)
            finally:
                self._kill(process)
                reader.join(5)
            if process.returncode:
                log.seek(start)
                raise _with_subject(
                    directory, _reported_failure(directory) or _failure_from_log(log, process.returncode)
                )

    def _kill(self, process: subprocess.Popen[str]) -> None:
        self._pids.remove(process.pid)
        _kill_with_descendants(process, spared=self._pids)

    def _start(self, module: str, directory: Path) -> subprocess.Popen[str]:
        user: dict[str, Any] = {}
        if os.geteuid() == 0:
            user = {"user": UNPRIVILEGED_ID, "group": UNPRIVILEGED_ID, "extra_groups": gpu_groups()}
        _chown_to_sandbox(directory)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that its orphans are reparented to the agent
        start: Callable[[], subprocess.Popen[str]] = partial(
            subprocess.Popen,
            [sys.executable, "-P", "-u", "-m", module],
            cwd=directory,
            env=subprocess_environment(self.gpu_uuids, directory),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
            **user,
        )
        return isolated(start) if self.isolate else start()

    def _supervise(self, process: subprocess.Popen[str], limit: int | None, seconds: int) -> None:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
                return
            if self.cancelled.is_set():
                raise CancelledError
            if time.monotonic() > deadline:
                raise Failure(Reason.BUILD_TIMEOUT, f"killed at the time limit of {seconds} s")
            # CUDA reserves far more address space than it uses, so an rlimit cannot do this.
            if limit and used_bytes(self._processes()) > limit:
                setting = "agent.resources" if limit == self.memory_limit_bytes else "agent.buildMemoryBaseMiB"
                message = f"killed at the memory limit of {limit >> 20} MiB, which the chart value {setting} raises"
                raise Failure(Reason.HOST_OUT_OF_MEMORY, message)
            if (left := psutil.virtual_memory().available) < _NODE_RESERVE_BYTES:
                raise Failure(Reason.HOST_OUT_OF_MEMORY, f"killed, since the node had only {left >> 20} MiB left")

    def _processes(self) -> Iterator[psutil.Process]:
        """Yields the subprocesses and their descendants, including orphans that were reparented to the agent."""
        for ours in psutil.Process().children():
            if ours.pid in self._pids or _is_unprivileged(ours):
                with suppress(psutil.Error):
                    yield from [ours, *ours.children(recursive=True)]

    def _copy_log(self, output: IO[str], log: IO[str]) -> None:
        written = 0
        overflow: deque[str] = deque(maxlen=_KEPT_LAST_LINES)
        for line in iter(partial(output.readline, _LONGEST_LINE), ""):
            if progress := parse_progress(line):
                self.on_progress(*progress)
            elif (written := written + len(line.encode())) > LOG_LIMIT_BYTES:
                overflow.append(line)
            else:
                _append(log, line)
        if overflow:
            _append(log, "".join(["[the log passed its size limit; its last lines follow]\n", *overflow]))


def _append(log: IO[str], text: str) -> None:
    with suppress(OSError):  # On a full disk the pipe must still be drained, or the subprocess would hang.
        print(text, end="", file=log, flush=True)


def _chown_to_sandbox(*paths: Path) -> None:
    for path in paths if os.geteuid() == 0 else ():
        os.chown(path, UNPRIVILEGED_ID, UNPRIVILEGED_ID, follow_symlinks=False)


def _kill_with_descendants(process: subprocess.Popen[str], spared: Collection[int]) -> None:
    """Kills a subprocess's whole tree, across sessions. Builds share a user, so no process may outlive its own."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    while orphans := [
        ours for ours in psutil.Process().children() if ours.pid not in spared and _is_unprivileged(ours)
    ]:
        for orphan in orphans:
            orphan.kill()
            orphan.wait()


def _is_unprivileged(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):  # a probe that has just ended
        return process.uids().real == UNPRIVILEGED_ID != os.getuid()
    return False


def _reported_failure(directory: Path) -> Failure | None:
    """Returns the failure that the subprocess wrote to its failure file, if any."""
    with suppress(OSError, ValidationError):
        reported = StepFailure.model_validate_json(read_result(directory / FAILURE_FILE))
        return Failure(reported.reason, reported.message, [line[:_LONGEST_EVIDENCE] for line in reported.evidence[:5]])
    return None


def _with_subject(directory: Path, failure: Failure) -> Failure:
    """Prefixes the message with what the subprocess was working on, if it recorded that."""
    with suppress(OSError):
        subject = read_result(directory / SUBJECT_FILE)[:_LONGEST_EVIDENCE].decode(errors="replace")
        return Failure(failure.reason, f"{subject}: {failure.message}", failure.evidence)
    return failure


def _failure_from_log(log: IO[str], status: int) -> Failure:
    diagnosis = diagnose(log, failed=True)
    assert diagnosis is not None
    if diagnosis.reason is Reason.UNKNOWN and status < 0:
        # Nothing but the kernel's out-of-memory killer sends a SIGKILL that we did not.
        reason = Reason.HOST_OUT_OF_MEMORY if status == -signal.SIGKILL else Reason.UNKNOWN
        return Failure(reason, f"the process was ended by {signal.Signals(-status).name}", diagnosis.evidence)
    return Failure.diagnosed(diagnosis)
