"""Acquires and releases a job's GPUs.

A holder pod keeps the scheduler from giving them to a pod, and a file lock keeps out other runtimes' agents.
"""

import fcntl
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from enginefleet.agent.allocation.choice import IDLE_SHARE, GpuAllocations, ReserveGpus, UseGpus, choose_gpu
from enginefleet.agent.allocation.gpu_memory import GpuMemoryTracker
from enginefleet.agent.allocation.pod_resources import PodResourcesClient
from enginefleet.agent.assigned import AssignedEngine, EngineWait
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.agent.settings import AgentSettings
from enginefleet.api.gpunode import Reservation
from enginefleet.api.names import DEFAULT_GPU_RESOURCE
from enginefleet.api.waits import WaitReason

_RESERVE_SECONDS = 20  # then the build starts unreserved, since serving must not depend on the operator
_YIELD_SECONDS = 3


class GpuAllocator:
    """Holds the GPU locks, and the reservation that asks the operator for holder pods."""

    def __init__(
        self, settings: AgentSettings, pod_resources: PodResourcesClient, gpu_memory: GpuMemoryTracker
    ) -> None:
        self._settings, self._pod_resources, self._gpu_memory = settings, pod_resources, gpu_memory
        self._locks = ExitStack()
        self._lock_times: dict[str, int | None] = {}
        self._reserving_since: float | None = None
        self._yielding_until = 0.0
        self.reservation: Reservation | None = None

    def acquire(
        self, assigned: AssignedEngine, inventory: Inventory, failed_on: Collection[str]
    ) -> UseGpus | EngineWait:
        """Locks GPUs for the engine's job, or returns what it must wait for. GPUs in `failed_on` are chosen last."""
        now = time.monotonic()
        if now < self._yielding_until:
            return EngineWait(WaitReason.QUEUED, "waiting pods get the GPU first")
        may_reserve = now - (self._reserving_since or now) < _RESERVE_SECONDS
        building: set[str] = set()
        while True:
            choice = self._choose(assigned, inventory, building, failed_on, may_reserve=may_reserve)
            wanted = choice.gpu_uuids if isinstance(choice, UseGpus) else ()
            if not (locked := {uuid for uuid in wanted if not self._try_lock(uuid)}):
                break
            self._locks.close()  # all or none, or two runtimes could each wait for the other's half
            for uuid in locked:
                self._lock_file(uuid).touch()  # a search or a benchmark that holds the lock then gives way
            building |= locked
        if isinstance(choice, ReserveGpus):
            resource = assigned.assignment.revision.gpus.resource_name or DEFAULT_GPU_RESOURCE
            self.reservation = Reservation(resource=resource, count=choice.count)
            self._reserving_since = self._reserving_since or now
            return EngineWait(WaitReason.RESERVING_GPU, "a holder pod is reserving a GPU for the build")
        return choice

    def would_reserve(self, assigned: AssignedEngine, inventory: Inventory) -> bool:
        """Whether `acquire` would only start a reservation."""
        if self.reservation:
            return False
        choice = self._choose(assigned, inventory, may_reserve=True)
        return isinstance(choice, ReserveGpus)

    def blocking_wait(
        self, assigned: AssignedEngine, inventory: Inventory, freed: Collection[str] = ()
    ) -> EngineWait | None:
        """Returns what would keep a build from starting here, even if the memory of the GPUs in `freed` were free."""
        free_bytes = {uuid: free for uuid, free in inventory.free_bytes.items() if uuid not in freed}
        choice = self._choose(assigned, replace(inventory, free_bytes=free_bytes), may_reserve=False)
        return choice if isinstance(choice, EngineWait) else None

    def lock_without_reserving(self, uuids: Collection[str]) -> bool:
        """Locks all of these GPUs or none, and returns whether it did. The scheduler may still give them to a pod."""
        if not (is_locked := all(map(self._try_lock, uuids))):
            self._locks.close()
        self._lock_times = {uuid: self._lock_time(uuid) for uuid in uuids}
        return is_locked

    def borrow(self, assigned: AssignedEngine, inventory: Inventory, idle: Collection[str]) -> UseGpus | EngineWait:
        """Locks one of these idle GPUs without reserving it, or returns why none will do."""
        wait = EngineWait(WaitReason.QUEUED, "another runtime is using the GPU", is_timed=True)
        for gpu in (gpu for gpu in assigned.gpus if gpu.uuid in idle):
            free = inventory.free_bytes.get(gpu.uuid)
            found = self._choose(replace(assigned, gpus=[gpu]), inventory, may_reserve=False)
            if free is not None and not gpu.unified_memory and free < IDLE_SHARE * (gpu.usable_mib << 20):
                wait = EngineWait(WaitReason.GPU, "waits for a GPU, since a process that belongs to no pod uses it")
            elif isinstance(found, EngineWait):
                wait = found
            elif isinstance(found, UseGpus) and not found.is_shared and self.lock_without_reserving(found.gpu_uuids):
                # Unified memory is the node's, which its other pods need too.
                return replace(found, available_bytes=free if gpu.unified_memory else None)
        return wait

    def is_taken(self, uuids: Collection[str]) -> bool:
        """Whether a pod is known to have one of these GPUs now. Any thread may call this."""
        allocations = self._complete_allocations()
        return any(uuid in allocations.serving for uuid in uuids) if allocations else False

    def is_wanted(self, uuids: Collection[str]) -> bool:
        """Whether a pod may have one of these unreserved GPUs, or another runtime's build waits for it.

        Any thread may call this.
        """
        if not (allocations := self._complete_allocations()):
            return True
        taken = {*allocations.serving, *allocations.held}
        return any(uuid in taken or self._lock_time(uuid) != self._lock_times.get(uuid) for uuid in uuids)

    def unlock(self, *, pods_are_waiting: bool) -> None:
        """Releases the locks. The reservation stays for the next build, unless pods are waiting for the GPU."""
        self._locks.close()
        self._reserving_since = None
        if pods_are_waiting and self.reservation:
            self._yielding_until = time.monotonic() + _YIELD_SECONDS

    def drop_reservation(self) -> None:
        self.reservation = self._reserving_since = None

    def _choose(
        self,
        assigned: AssignedEngine,
        inventory: Inventory,
        building: Collection[str] = (),
        failed_on: Collection[str] = (),
        *,
        may_reserve: bool,
    ) -> UseGpus | ReserveGpus | EngineWait:
        allocations = self._complete_allocations()
        budget = self._gpu_memory.budget(assigned, allocations)
        may_reserve = may_reserve and not self._settings.dra  # a holder pod asks the device plugin for its GPU
        return choose_gpu(assigned, allocations, inventory.free_bytes, building, failed_on, may_reserve, budget)

    def _complete_allocations(self) -> GpuAllocations | None:
        allocations = self._pod_resources.read()
        return None if allocations and allocations.is_partial else allocations

    def _lock_file(self, uuid: str) -> Path:
        return self._settings.cache / f"{uuid}.lock"  # no runtime's directory has a dot in its name

    def _lock_time(self, uuid: str) -> int | None:
        with suppress(OSError):
            return self._lock_file(uuid).stat().st_mtime_ns
        return None

    def _try_lock(self, uuid: str) -> bool:
        """The kernel releases the lock if the agent dies."""
        if not (path := self._lock_file(uuid)).exists():
            path.touch(0o600)
        with suppress(BlockingIOError):
            fcntl.flock(self._locks.enter_context(path.open()), fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False
