"""Watches the agent's own GpuNode and writes its status. The agent touches no other object."""

import logging
import threading
import time
from collections.abc import Callable

from pydantic import ValidationError

from enginefleet.api.gpunode import AgentReport, GpuNode, GpuNodeStatus
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import GPU_NODE

logger = logging.getLogger(__name__)

_RESEND_SECONDS = 240


class GpuNodeClient:
    """Keeps `node` current from a watch, and writes one runtime's report into its status."""

    def __init__(self, kube: Kube, node: str, runtime_name: str, on_change: Callable[[], None]) -> None:
        self._kube, self._name, self._runtime_name, self._on_change = kube, node, runtime_name, on_change
        self.node: GpuNode | None = None
        self._sent: AgentReport | None = None
        self._stored: AgentReport | None = None
        self._sent_at = 0.0
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def last_report(self) -> AgentReport | None:
        return self.node.status.runtimes.get(self._runtime_name) if self.node else None

    def send(self, report: AgentReport) -> bool:
        """Writes the report unless it is already stored. Returns False if the write failed and must be retried."""
        if report == self._sent and self._is_still_stored():
            return True
        # Either write touches only this runtime's entry.
        try:
            if self.node and self.last_report:
                below = f"/runtimes/{self._runtime_name}"
                answer = self._kube.set_status(GPU_NODE, self.node.metadata, report.to_json(), below)
            else:
                first = {"status": {"runtimes": {self._runtime_name: report.to_json()}}}
                answer = self._kube.merge(GPU_NODE, "", self._name, first, "/status")
        except ApiError as error:
            logger.warning("cannot write the GpuNode's status: %s", error)
            return False
        self._sent, self._sent_at = report, time.monotonic()
        self._stored = GpuNodeStatus.model_validate(answer["status"]).runtimes[self._runtime_name]
        return True

    def _is_still_stored(self) -> bool:
        """Whether the last report needs no rewrite.

        Someone may have undone the write. An older CRD also prunes some fields, so a pruned report is sent again now
        and then, in case the CRD has been upgraded.
        """
        is_pruned = self._stored != self._sent
        return self.last_report == self._stored and not (
            is_pruned and time.monotonic() - self._sent_at > _RESEND_SECONDS
        )

    def _follow(self) -> None:
        while True:
            try:
                self._create_if_absent()
                for raw in self._kube.follow(GPU_NODE, self._name):
                    before, self.node = self.node, GpuNode.model_validate(raw)
                    if before is None or before.spec != self.node.spec or not self.last_report:
                        self._on_change()
            except (ApiError, ValidationError) as error:
                logger.warning("cannot watch GpuNode %s: %s", self._name, error)
            time.sleep(2)

    def _create_if_absent(self) -> None:
        if self._kube.get(GPU_NODE, "", self._name) is None:
            self._kube.create(GPU_NODE, GPU_NODE.manifest({"name": self._name}))
