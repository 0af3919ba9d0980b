"""The base of the jobs that borrow an idle GPU."""

import threading

from enginefleet.agent.jobs.engine_job import EngineJob
from enginefleet.agent.watchdog import CancelledError

_POLL_SECONDS = 0.25  # the kubelet gives a pod its GPU before it even starts a container


class IdleGpuJob(EngineJob):
    """Reserves no GPU, and stops as soon as a pod or a build wants one of its GPUs."""

    _log_mode = "a"

    @property
    def gives_way(self) -> bool:
        return True

    def run(self) -> None:
        threading.Thread(target=self._cancel_when_gpu_is_taken, daemon=True).start()
        super().run()

    def _stop_if_disturbed(self) -> None:
        """Call it before a figure is kept: one that was measured beside a pod says nothing about the engine."""
        if self.cancelled.is_set() or self._is_taken():
            self.cancelled.set()
            raise CancelledError

    def _cancel_when_gpu_is_taken(self) -> None:
        while not (self.cancelled.wait(_POLL_SECONDS) or self.done):
            if self._is_taken():
                self.cancelled.set()
