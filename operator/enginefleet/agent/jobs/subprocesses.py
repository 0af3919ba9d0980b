"""Starts a job's subprocesses ahead of their tasks, so that they load their libraries while earlier steps run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from enginefleet.agent.cache.disk import Scratch
from enginefleet.agent.sandbox.runner import Sandbox, SandboxedProcess


class SubprocessPool:
    """Holds at most one started subprocess that has no task yet."""

    def __init__(self, sandbox: Sandbox, scratch: Scratch) -> None:
        self._sandbox, self._scratch = sandbox, scratch
        self._waiting: dict[str, SandboxedProcess] = {}
        self._cleanup = ExitStack()

    def expect(self, module: str) -> None:
        """Starts this module's subprocess in place of any that waits. A wrong guess costs only that start."""
        if module not in self._waiting:
            self.close()
            directory = self._cleanup.enter_context(self._scratch.directory())
            self._waiting[module] = self._cleanup.enter_context(self._sandbox.prepare(module, directory))

    @contextmanager
    def take(self, module: str) -> Iterator[SandboxedProcess]:
        """Yields the module's subprocess, and cleans up after it."""
        self.expect(module)
        with self._cleanup.pop_all():
            yield self._waiting.pop(module)

    def close(self) -> None:
        self._waiting.clear()
        self._cleanup.close()
