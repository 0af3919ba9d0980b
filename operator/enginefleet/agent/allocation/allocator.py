"""Get a GPU for a build and give it back: a reservation against the scheduler, a lock against other runtimes."""

import fcntl
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress

from enginefleet.agent.allocation.choice import ReserveGpus, UseGpus, choose_gpu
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
    def __init__(self, settings: AgentSettings, pod_resources: PodResourcesClient, budgeter: GpuMemoryTracker) -> None:
        self._settings, self._pod_resources, self._budgeter = settings, pod_resources, budgeter
        self._locks = ExitStack()
        self._reserving_since: float | None = None
        self._yielding_until = 0.0
        self.reservation: Reservation | None = None

    def acquire(self, order: AssignedEngine, inventory: Inventory, failed_on: Collection[str]) -> UseGpus | EngineWait:
        now = time.monotonic()
        if now < self._yielding_until:
            return EngineWait(WaitReason.QUEUED, "waiting pods get the GPU first")
        may_reserve = now - (self._reserving_since or now) < _RESERVE_SECONDS
        building: set[str] = set()
        while True:
            choice = self._choose(order, inventory, building, failed_on, may_reserve=may_reserve)
            wanted = choice.gpu_uuids if isinstance(choice, UseGpus) else ()
            if not (locked := {uuid for uuid in wanted if not self._try_lock(uuid)}):
                break
            self._locks.close()  # all or none, or two runtimes could each wait for the other's half
            building |= locked
        if isinstance(choice, ReserveGpus):
            resource = order.assignment.revision.gpus.resource_name or DEFAULT_GPU_RESOURCE
            self.reservation = Reservation(resource=resource, count=choice.count)
            self._reserving_since = self._reserving_since or now
            return EngineWait(WaitReason.RESERVING_GPU, "a holder pod is taking a GPU from the scheduler")
        return choice

    def would_reserve(self, order: AssignedEngine, inventory: Inventory) -> bool:
        """Whether `acquire` would only begin to ask for a holder."""
        if self.reservation:
            return False
        choice = self._choose(order, inventory, may_reserve=True)
        return isinstance(choice, ReserveGpus)

    def obstacle(self, order: AssignedEngine, inventory: Inventory) -> EngineWait | None:
        """What would stop a build here, so that the operator can ask another node."""
        choice = self._choose(order, inventory, may_reserve=False)
        return choice if isinstance(choice, EngineWait) else None

    def borrow(self, uuids: Collection[str]) -> bool:
        """Lock these, and leave them to the scheduler."""
        if not (is_locked := all(map(self._try_lock, uuids))):
            self._locks.close()
        return is_locked

    def is_taken(self, uuids: Collection[str]) -> bool:
        """Whether a pod has one of these now. Any thread may ask."""
        allocations = self._pod_resources.read()
        return allocations is not None and any(uuid in allocations.serving for uuid in uuids)

    def unlock(self, *, pods_are_waiting: bool) -> None:
        """Keeps the reservation for the next build, unless pods should have the GPU."""
        self._locks.close()
        self._reserving_since = None
        if pods_are_waiting and self.reservation:
            self._yielding_until = time.monotonic() + _YIELD_SECONDS

    def drop_reservation(self) -> None:
        self.reservation = self._reserving_since = None

    def _choose(
        self,
        order: AssignedEngine,
        inventory: Inventory,
        building: Collection[str] = (),
        failed_on: Collection[str] = (),
        *,
        may_reserve: bool,
    ) -> UseGpus | ReserveGpus | EngineWait:
        allocations = self._pod_resources.read()
        budget = self._budgeter.budget(order, allocations)
        return choose_gpu(order, allocations, inventory.free_bytes, building, failed_on, may_reserve, budget)

    def _try_lock(self, uuid: str) -> bool:
        # Beside the runtimes' directories, whose names cannot hold a dot. The kernel frees it if we die.
        path = self._settings.cache / f"{uuid}.lock"
        path.touch(0o600)
        with suppress(BlockingIOError):
            fcntl.flock(self._locks.enter_context(path.open()), fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False
