"""Asks the kubelet's pod-resources API which container has which GPU."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import grpc

from enginefleet.agent.allocation.choice import DRA_DRIVER, GpuAllocations, GpuContainer, TimeSlices
from enginefleet.agent.allocation.podresources_pb2 import (
    AllocatableResourcesResponse,
    ContainerDevices,
    DynamicResource,
    ListPodResourcesResponse,
)
from enginefleet.api.names import HOLDER_CONTAINER, PLACEHOLDER_CONTAINER

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2  # the API has no watch
_SLICED_POLL_SECONDS = 0.5  # a pod on a time-sliced GPU cannot start until the agent has reported it
_GRACE_SECONDS = 15  # a kubelet restarts within this
# The GPU Operator's DCGM claims every GPU with admin access, which the kubelet shows like any other claim.
_MONITOR_CONTAINERS = ("nvidia-dcgm-ctr", "nvidia-dcgm-exporter-dra")
_SLICE_MARK = "::"  # a time slice's ID is its GPU's UUID, this mark and a number


class PodResourcesClient:
    """Reads the kubelet's GPU allocations, and keeps the latest in `latest`."""

    def __init__(self, socket: Path | None, holder_prefix: str) -> None:
        self._socket, self._holder_prefix = socket, holder_prefix
        self._failing_since: float | None = None
        self._lock = threading.Lock()
        self._uuids_by_device: Mapping[str, str] = {}
        self.latest: GpuAllocations | None = None

    def identify_gpus(self, uuids_by_minor: Mapping[int, str]) -> None:
        """Takes the GPUs' minor numbers, after which NVIDIA's DRA driver names its devices."""
        named = {f"gpu-{minor}": uuid for minor, uuid in uuids_by_minor.items()}
        if named != self._uuids_by_device:
            self._uuids_by_device = named
            self.read()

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
                time.sleep(_SLICED_POLL_SECONDS if seen and seen.slices else _POLL_SECONDS)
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
        return _allocations(listed, allocatable, self._holder_prefix, self._uuids_by_device)


def _allocations(
    listed: ListPodResourcesResponse,
    allocatable: AllocatableResourcesResponse,
    holder_prefix: str,
    uuids_by_device: Mapping[str, str],
) -> GpuAllocations:
    taken: set[tuple[str, str]] = set()
    held: set[tuple[str, str]] = set()
    containers: set[GpuContainer] = set()
    claimed: set[str] = set()
    holder_pods = 0
    for pod in listed.pod_resources:
        for container in pod.containers:
            gpus = _gpus(container.devices)
            holder_pods += bool(gpus and container.name == HOLDER_CONTAINER and pod.name.startswith(holder_prefix))
            if container.name in (HOLDER_CONTAINER, PLACEHOLDER_CONTAINER):
                held.update(gpus)
            elif container.name not in _MONITOR_CONTAINERS:
                taken.update(gpus)
                claimed.update(devices := _claimed_devices(container.dynamic_resources))
                uuids = _uuids(gpus) | _identified(devices, uuids_by_device)
                containers.update(GpuContainer(pod.namespace, pod.name, container.name, uuid) for uuid in uuids)
    offered = _gpus(allocatable.devices)
    free = [resource for resource, _ in offered - taken]
    counts = {resource: free.count(resource) for resource, _ in sorted(offered)}
    return GpuAllocations(
        serving={container.gpu_uuid for container in containers},
        held=_uuids(held),
        holder_pods=holder_pods,
        free=counts,
        containers=containers,
        slices=_time_slices(offered, taken | held),
        claimed=_identified(claimed, uuids_by_device),
        is_partial=not claimed <= uuids_by_device.keys(),
    )


def _time_slices(offered: set[tuple[str, str]], given: set[tuple[str, str]]) -> dict[str, TimeSlices]:
    """Counts each GPU's slices. Those of pods count even while a restarting device plugin offers none."""
    total, taken = (
        Counter(device.partition(_SLICE_MARK)[0] for _, device in gpus if _SLICE_MARK in device)
        for gpus in (offered | given, given)
    )
    return {uuid: TimeSlices(count, taken[uuid]) for uuid, count in total.items()}


def _claimed_devices(claims: Iterable[DynamicResource]) -> set[str]:
    devices = (device for claim in claims for device in claim.claim_resources)
    return {device.device_name for device in devices if device.driver_name == DRA_DRIVER}


def _identified(devices: Iterable[str], uuids_by_device: Mapping[str, str]) -> set[str]:
    return {uuids_by_device[device] for device in devices if device in uuids_by_device}


def _gpus(groups: Iterable[ContainerDevices]) -> set[tuple[str, str]]:
    """Returns resource names and device IDs, leaving out other plugins' devices, such as network cards."""
    return {
        (group.resource_name, device)
        for group in groups
        for device in group.device_ids
        if group.resource_name.startswith("nvidia.com/") or device.startswith(("GPU-", "MIG-"))
    }


def _uuids(gpus: Iterable[tuple[str, str]]) -> set[str]:
    return {device.partition(_SLICE_MARK)[0] for _, device in gpus}
