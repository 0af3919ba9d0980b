"""Decides whether a shared GPU can be emptied into others that are in use, from what the models' plans say."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from enginefleet.controller.decide.placement.shared.room import FULL_LOAD, VERIFICATION_MIB
from enginefleet.controller.fleet import Share, ShareState


@dataclass
class _Room:
    gpu_class: str
    memory_mib: int
    load: float = FULL_LOAD
    models: set[tuple[str, str]] = field(default_factory=set)

    def takes(self, share: Share) -> bool:
        fits = max(share.memory_mib, VERIFICATION_MIB) <= self.memory_mib and share.load <= self.load
        return fits and share.gpu.gpu_class == self.gpu_class and (share.namespace, share.model) not in self.models

    def add(self, share: Share) -> None:
        self.memory_mib, self.load = self.memory_mib - share.memory_mib, self.load - share.load
        self.models.add((share.namespace, share.model))


def can_be_emptied(node: str, gpu: str | None, shares: Mapping[str, Sequence[Share]]) -> bool:
    """Whether all pods of the GPU fit on busier ones, and no other GPU is being left meanwhile.

    Without `gpu`, it is about the whole node, since the device plugin gives new pods its emptiest GPU. Pods go only
    toward more load or memory, so they never come back.
    """
    groups: defaultdict[str, list[Share]] = defaultdict(list)
    for name, on_node in shares.items():
        for share in on_node:
            groups[share.gpu.uuid if gpu else name].append(share)
    source = groups.pop(gpu or node, [])
    if not all(share.state in (ShareState.MOVABLE, ShareState.LEAVING) for share in source):
        return False
    if any(share.state is ShareState.LEAVING for group in groups.values() for share in group):
        return False
    staying = [share for share in source if share.state is ShareState.MOVABLE]
    rooms: dict[str, _Room] = {}
    for group in (group for group in groups.values() if _weight(group) > _weight(staying)):
        for share in group:
            rooms.setdefault(share.gpu.uuid, _Room(share.gpu.gpu_class, share.gpu.usable_mib)).add(share)
    for share in sorted(staying, key=lambda share: -share.memory_mib / max(share.gpu.usable_mib, 1) - share.load):
        if not (fitting := [room for room in rooms.values() if room.takes(share)]):
            return False
        min(fitting, key=lambda room: room.memory_mib / share.gpu.usable_mib + room.load / FULL_LOAD).add(share)
    return bool(staying)


def _weight(group: Sequence[Share]) -> tuple[float, int, str]:
    load, memory_mib = round(sum(share.load for share in group), 1), sum(share.memory_mib for share in group)
    return load, memory_mib, min((share.gpu.uuid for share in group), default="")
