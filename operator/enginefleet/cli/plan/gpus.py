"""Counts the pods of a model that a cluster's GPUs could take."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from enginefleet.api.model_status import Release
from enginefleet.api.names import GPU_PRICE_LABEL
from enginefleet.controller.decide.common.prices import price_of_label
from enginefleet.controller.decide.placement.eligibility import eligible_node
from enginefleet.controller.fleet import Fleet


class PodKind(NamedTuple):
    """A GPU class, and the price of a pod there if its node's label gives one."""

    gpu_class: str
    price: float | None = None


def room_for(releases: Sequence[Release], fleet: Fleet) -> Counter[PodKind]:
    """Returns how many pods of each kind would fit if no GPU were in use. There is one release for each runtime."""
    room: Counter[PodKind] = Counter()
    for release in releases:
        gpus_per_pod = release.revision.gpus_per_pod
        for found in (eligible_node(fleet, name, release) for name in fleet.nodes):
            if not (found and found.node.schedulable):
                continue
            price = price_of_label(found.node.labels.get(GPU_PRICE_LABEL))
            offered = len(found.agent.gpus) if release.dra else found.node.devices(release.gpu_resource)
            for engine in (engine for engine in found.wanted if not engine.has_stalled):
                gpus = min(len(engine.gpus), offered)  # the time slices of a GPU add no capacity
                offered -= gpus
                room[PodKind(engine.gpu_class, price and price * gpus_per_pod)] += gpus // gpus_per_pod
    return +room
