"""A job's children. Each loads its libraries ahead of its task: while files are copied, or while the last one works."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from enginefleet.agent.cache.disk import Scratch
from enginefleet.agent.sandbox.runner import Sandbox, SandboxedProcess


class SubprocessPool:
    def __init__(self, sandbox: Sandbox, scratch: Scratch) -> None:
        self._sandbox, self._scratch = sandbox, scratch
        self._waiting: dict[str, SandboxedProcess] = {}
        self._cleanup = ExitStack()

    def expect(self, module: str) -> None:
        """A wrong guess costs only the child that was started for it."""
        if module not in self._waiting:
            self.close()
            directory = self._cleanup.enter_context(self._scratch.directory())
            self._waiting[module] = self._cleanup.enter_context(self._sandbox.prepare(module, directory))

    @contextmanager
    def take(self, module: str) -> Iterator[SandboxedProcess]:
        self.expect(module)
        with self._cleanup.pop_all():
            yield self._waiting.pop(module)

    def close(self) -> None:
        self._waiting.clear()
        self._cleanup.close()
