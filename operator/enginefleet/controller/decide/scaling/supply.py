"""Works out which GPUs a release's pods have and could get, and what a pod on each holds and costs."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from enginefleet.api.capacity import GpuGroup
from enginefleet.api.names import GPU_CLASS_LABEL, GPU_PRICE_LABEL, RELEASE_LABEL
from enginefleet.controller.decide.common.prices import Prices
from enginefleet.controller.decide.placement.class_status import class_statuses
from enginefleet.controller.decide.placement.eligibility import EligibleNode
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.scaling.curve import Curve
from enginefleet.controller.decide.scaling.mix import Supply
from enginefleet.controller.decide.scaling.policy import Mix
from enginefleet.controller.views import Pod
from enginefleet.formats import FORMATS

_NEARLY_AS_FAST, _RELAXED_TARGET = 1.5, 5


@dataclass(frozen=True)
class Gpus:
    """The GPUs of the nodes that hold one release."""

    placement: Placement
    prices: Prices
    avoided: Collection[GpuGroup] = ()

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """The curve of each class that has been timed."""
        streams = FORMATS[self.placement.release.revision.format].has_many_streams
        classes = (entry for part in self.placement.parts for entry in class_statuses(part, ()))
        return {entry.name: Curve.of(entry.speed, streams=streams) for entry in classes if entry.speed}

    @cached_property
    def free(self) -> Mix:
        """How many more pods could start at once in each group."""
        free: Mix = Counter()
        for node in self.placement.usable_nodes.values():
            reserved = node.agent.reservation.count if node.agent.reservation else 0
            free[group_of_node(node)] += max(node.free_slots - reserved, 0)
        return +Counter({group: slots for group, slots in free.items() if group not in self.avoided})

    def group_of(self, pod: Pod) -> GpuGroup:
        """Returns the group of the GPU that a scheduled pod really got, as far as that is known."""
        node, gpu_class = self.placement.nodes.get(pod.node), pod.metadata.labels.get(GPU_CLASS_LABEL)
        group = group_of_node(node) if node else GpuGroup(classes=["unknown"])
        if node and not gpu_class:
            gpu_class = node.agent.pod_classes.get(f"{pod.metadata.namespace}/{pod.name}")
        return group.replace(classes=[gpu_class]) if gpu_class else group

    def slowdown_of(self, pod: Pod) -> float:
        """Returns how many times as long a pod's passes take for its neighbours' work.

        Processes take turns, so a pod gets the time that its neighbours leave, and at least an equal part of it.
        """
        node = self.placement.nodes.get(pod.node)
        gpus = node.shared.gpus_of(pod.metadata.namespace, pod.name) if node and node.shared else []
        others = [other for gpu in gpus[:1] for other in gpu.occupants if other.pod != pod.name]
        # The model's own pods of another release are on their way in or out, and have no load beside this one's.
        own, release = (pod.metadata.namespace, pod.model), pod.metadata.labels.get(RELEASE_LABEL)
        loads = [o.load for o in others if o.load and ((o.namespace, o.model) != own or o.release == release)]
        return 1 / max(1 - sum(loads), 1 / (1 + len(loads)))

    def beside_neighbours(self, curves: Mapping[str, Curve], pods: Sequence[Pod]) -> dict[str, Curve]:
        """Returns each class's curve as these pods have it on average, in steps that the load's noise stays within."""
        slowdowns = {
            name: round(fmean([self.slowdown_of(pod) for pod in pods if name in self.group_of(pod).classes] or [1]), 1)
            for name in curves
        }
        return {name: curve.slowed(slowdowns[name]) for name, curve in curves.items()}

    def groups_of(self, pods: Iterable[Pod]) -> Mix:
        return Counter(map(self.group_of, pods))

    def price_of(self, group: GpuGroup) -> float:
        """Returns one pod's price. Where the device plugin chooses among classes, it is that of the dearest."""
        gpus = self.placement.release.revision.gpus_per_pod
        return gpus * max(self.prices.of(name, group.price_label) for name in group.classes)

    def rank_of(self, group: GpuGroup) -> int:
        preferred = self.placement.release.preferred_classes
        return max(
            (preferred.index(name) if name in preferred else len(preferred) for name in group.classes), default=0
        )

    def supplies(self, capacities: Mapping[str, float], pods: Sequence[Pod]) -> dict[GpuGroup, Supply[GpuGroup]]:
        """Returns each group that has some of these scheduled pods, or a node that could take one."""
        running = self.groups_of(pods)
        return {
            group: Supply(
                group,
                capacity=min(capacities.get(name, 0) for name in group.classes),
                price=self.price_of(group),
                running=running[group],
                free=self.free[group],
                rank=self.rank_of(group),
            )
            for group in sorted({*running, *map(group_of_node, self.placement.usable_nodes.values())}, key=str)
        }


def group_of_node(node: EligibleNode) -> GpuGroup:
    classes = [engine.gpu_class for engine in node.wanted or node.engines]
    return GpuGroup(classes=classes, price_label=node.node.labels.get(GPU_PRICE_LABEL, ""))


def capacities_at(target_seconds: float, curves: Mapping[str, Curve], obtainable: Collection[str]) -> dict[str, float]:
    """Returns what a pod of each class holds within the target.

    If no class that can be had meets the target, slow answers are better than none. The fastest of those classes then
    hold what keeps their queues short.
    """
    capacities = {name: curve.capacity(target_seconds) for name, curve in curves.items()}
    options = {name: curve for name, curve in curves.items() if name in obtainable} or curves
    if any(capacities[name] for name in options):
        return capacities
    fastest = min((curve.idle_seconds for curve in options.values()), default=0)
    return capacities | {
        name: curve.capacity(curve.idle_seconds * _RELAXED_TARGET)
        for name, curve in options.items()
        if curve.idle_seconds <= fastest * _NEARLY_AS_FAST
    }
