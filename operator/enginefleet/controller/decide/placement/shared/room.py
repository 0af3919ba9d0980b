"""A node's shared GPUs with the pods that are on them, and the room that is left for another."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

from enginefleet.api.gpunode import AdmittedPod, Gpu
from enginefleet.controller.fleet import Share
from enginefleet.controller.views import GpuNodeView
from enginefleet.controller.views.memory_need import MemoryNeed

FULL_LOAD = 0.8
"""The load up to which a GPU is filled. Nearer to 1, requests wait long for their turn."""
VERIFICATION_MIB = 1536
"""The least room in which an agent verifies an engine beside the pods."""
LOAD_WINDOW = timedelta(minutes=10)
"""A model's load is that of its busiest minute in this time, so that a pause moves no pod."""
LEAST_LOAD = 0.05
"""Below this load, a pod hardly delays its neighbours."""


@dataclass(frozen=True, slots=True)
class Occupant:
    """A Triton pod on a shared GPU, or one that is expected there."""

    namespace: str
    model: str
    pod: str
    memory_mib: int
    release: str = ""
    load: float = 0
    is_leaving: bool = False
    """Whether it is stopping, or is being replaced on another GPU."""


@dataclass(frozen=True, slots=True)
class SharedGpu:
    gpu: Gpu
    resource: str | None
    """The resource under which the device plugin offers its slices. It is None with DRA."""
    slices: int = 0
    taken_slices: int = 0
    foreign_mib: int = 0
    """The memory in use while a pod that is not ours has the GPU. Its need is unknown, so all of that counts."""
    occupants: tuple[Occupant, ...] = ()

    @property
    def reserved_mib(self) -> int:
        return self.foreign_mib + sum(occupant.memory_mib for occupant in self.occupants)

    @property
    def load(self) -> float:
        """The load of the pods that stay."""
        return sum(occupant.load for occupant in self.occupants if not occupant.is_leaving)

    def has_room(self, memory_mib: int) -> bool:
        return self.room_for(memory_mib) > 0

    def room_for(self, memory_mib: int) -> int:
        if not self.gpu.usable_mib:  # its size is unknown, so only a pod that is alone is safe
            return int(not self.reserved_mib)
        return max((self.gpu.usable_mib - self.reserved_mib) // max(memory_mib, 1), 0)

    def with_occupant(self, occupant: Occupant) -> Self:
        return replace(self, occupants=(*self.occupants, occupant), taken_slices=self.taken_slices + 1)


@dataclass(frozen=True, slots=True)
class SharedNode:
    gpu_node: GpuNodeView
    gpus: Sequence[SharedGpu]
    agents_up: Collection[str]
    expected: Sequence[Share] = ()
    """The pods that models' plans mean to start here."""
    admitted: Sequence[AdmittedPod] = ()
    waiting: Collection[str] = ()
    """The UIDs of the pods that are not admitted yet."""
    refused: Collection[str] = ()
    """The UIDs of those among them that got a GPU on which no room is coming."""

    @property
    def is_time_sliced(self) -> bool:
        return any(gpu.resource for gpu in self.gpus)

    def offers(self, need: MemoryNeed) -> bool:
        """Whether such a pod would get one of the shared GPUs here, and not a whole one under another resource."""
        return any(gpu.resource == need.resource for gpu in self.gpus)

    def mib_on(self, gpu: SharedGpu, need: MemoryNeed) -> int:
        return need.mib_on(gpu.gpu, self.gpu_node)

    def likely_gpus(self, need: MemoryNeed) -> list[SharedGpu]:
        """Returns the GPUs that the next such pod may get. The device plugin takes one with the fewest slices taken."""
        gpus = [gpu for gpu in self.gpus if gpu.resource == need.resource]
        if not need.resource:
            with_engine = [gpu for gpu in gpus if (need.revision, gpu.gpu.gpu_class) in self.gpu_node.engines]
            return with_engine or [gpu for gpu in gpus if not gpu.gpu.problem]
        free = [gpu for gpu in gpus if gpu.taken_slices < gpu.slices]
        fewest = min((gpu.taken_slices for gpu in free), default=0)
        return [gpu for gpu in free if gpu.taken_slices == fewest]

    def gpus_with_room(self, need: MemoryNeed) -> list[SharedGpu]:
        """Returns the likely GPUs on which such a pod could start."""
        return [gpu for gpu in self.likely_gpus(need) if self._room_on(gpu, need)]

    def room_for(self, need: MemoryNeed) -> int:
        """Returns how many such pods could start, one after another."""
        if not need.resource:
            return sum(self._room_on(gpu, need) for gpu in self.likely_gpus(need))
        gpus = [gpu for gpu in self.gpus if gpu.resource == need.resource]
        ends = [(gpu, min(gpu.taken_slices + self._room_on(gpu, need), gpu.slices)) for gpu in gpus]
        # The plugin keeps the GPUs level, so none gets more than one slice beyond a GPU that memory has stopped.
        level = min((end + 1 for gpu, end in ends if end < gpu.slices), default=math.inf)
        return int(sum(max(min(end, level) - gpu.taken_slices, 0) for gpu, end in ends))

    def can_verify(self, need: MemoryNeed) -> bool:
        return any(not g.reserved_mib or g.has_room(max(self.mib_on(g, need), VERIFICATION_MIB)) for g in self.gpus)

    def with_occupant(self, uuids: Collection[str], occupant: Occupant) -> Self:
        return replace(self, gpus=[gpu.with_occupant(occupant) if gpu.gpu.uuid in uuids else gpu for gpu in self.gpus])

    def with_expected(self, shares: Collection[Share]) -> Self:
        node = self
        for share in shares:
            occupant = Occupant(share.namespace, share.model, share.pod, share.memory_mib, load=share.load)
            node = node.with_occupant([share.gpu.uuid], occupant)
        return node

    def gpus_of(self, namespace: str, pod: str) -> list[SharedGpu]:
        return [gpu for gpu in self.gpus if any((o.namespace, o.pod) == (namespace, pod) for o in gpu.occupants)]

    def _room_on(self, gpu: SharedGpu, need: MemoryNeed) -> int:
        if need.resource and not self._can_admit(need):
            return 0
        room = gpu.room_for(self.mib_on(gpu, need))
        if not need.apart_from:
            return room
        return min(room, not any(other.release == need.apart_from and not other.is_leaving for other in gpu.occupants))

    def _can_admit(self, need: MemoryNeed) -> bool:
        """Whether the agent that would tell the pod of its admission is up."""
        holding = [name for name, agent in self.gpu_node.agents.items() if need.revision in agent.interfaces]
        return any(name in self.agents_up for name in holding or self.gpu_node.agents)
