"""Asks the kubelet's pod-resources API which container has which GPU."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import grpc

from enginefleet.agent.allocation.choice import GpuAllocations, GpuContainer
from enginefleet.agent.allocation.podresources_pb2 import (
    AllocatableResourcesResponse,
    ContainerDevices,
    ListPodResourcesResponse,
)
from enginefleet.api.names import HOLDER_CONTAINER, PLACEHOLDER_CONTAINER

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2  # the API has no watch
_GRACE_SECONDS = 15  # a kubelet restarts within this


class PodResourcesClient:
    """Reads the kubelet's GPU allocations, and keeps the latest in `latest`."""

    def __init__(self, socket: Path | None, holder_prefix: str) -> None:
        self._socket, self._holder_prefix = socket, holder_prefix
        self._failing_since: float | None = None
        self._lock = threading.Lock()
        self.latest: GpuAllocations | None = None

    def read(self) -> GpuAllocations | None:
        """Returns the allocations (the last ones during a short outage), or None if the kubelet cannot be asked."""
        if not self._socket:
            return None
        with self._lock:
            try:
                self.latest, self._failing_since = self._query(), None
            except grpc.RpcError as error:
                if self._failing_since is None:
                    logger.warning("cannot ask the kubelet about GPUs: %s", error.details())
                    self._failing_since = time.monotonic()
                if time.monotonic() - self._failing_since >= _GRACE_SECONDS:
                    self.latest = None
            return self.latest

    def follow(self, on_change: Callable[[], None]) -> None:
        """Polls in the background, and calls `on_change` when the allocations change."""

        def poll() -> None:
            seen = self.latest
            while True:
                time.sleep(_POLL_SECONDS)
                if seen != (seen := self.read()):
                    on_change()

        if self._socket:
            self.read()
            threading.Thread(target=poll, daemon=True).start()

    def _query(self) -> GpuAllocations:
        # A new channel each time, since one that has failed backs off for up to two minutes.
        with grpc.insecure_channel(f"unix://{self._socket}") as channel:

            def call(method: str) -> Any:
                empty_request: Any = b""
                return channel.unary_unary(f"/v1.PodResourcesLister/{method}")(empty_request, timeout=5)

            listed = ListPodResourcesResponse.FromString(call("List"))
            allocatable = AllocatableResourcesResponse.FromString(call("GetAllocatableResources"))
        return _allocations(listed, allocatable, self._holder_prefix)


def _allocations(
    listed: ListPodResourcesResponse, allocatable: AllocatableResourcesResponse, holder_prefix: str
) -> GpuAllocations:
    taken: set[tuple[str, str]] = set()
    held: set[tuple[str, str]] = set()
    containers: set[GpuContainer] = set()
    holder_pods = 0
    for pod in listed.pod_resources:
        for container in pod.containers:
            gpus = _gpus(container.devices)
            holder_pods += bool(gpus and container.name == HOLDER_CONTAINER and pod.name.startswith(holder_prefix))
            if container.name in (HOLDER_CONTAINER, PLACEHOLDER_CONTAINER):
                held.update(gpus)
            else:
                taken.update(gpus)
                containers.update(GpuContainer(pod.namespace, pod.name, container.name, uuid) for uuid in _uuids(gpus))
    offered = _gpus(allocatable.devices)
    free = [resource for resource, _ in offered - taken]
    counts = {resource: free.count(resource) for resource, _ in sorted(offered)}
    return GpuAllocations(_uuids(taken), _uuids(held), holder_pods, counts, containers)


def _gpus(groups: Iterable[ContainerDevices]) -> set[tuple[str, str]]:
    """Returns resource names and device IDs, leaving out other plugins' devices, such as network cards."""
    return {
        (group.resource_name, device)
        for group in groups
        for device in group.device_ids
        if group.resource_name.startswith("nvidia.com/") or device.startswith(("GPU-", "MIG-"))
    }


def _uuids(gpus: Iterable[tuple[str, str]]) -> set[str]:
    # A time-sliced replica is its GPU's UUID with "::<number>" added.
    return {device.partition("::")[0] for _, device in gpus}
