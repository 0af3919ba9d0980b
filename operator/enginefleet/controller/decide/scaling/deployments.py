"""Spreads each release's pods over its Deployments, so that the right pods stop and new ones get the right GPUs.

The rollout says how many pods a release has. Beside the release's own Deployment, whose pods run anywhere, there is
one for each group of GPUs that pods were started on by choice.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from enginefleet.api.capacity import GpuGroup
from enginefleet.api.model_status import Handover, History, Release
from enginefleet.api.names import GPU_GROUP_LABEL
from enginefleet.api.phases import Phase, needs_old_pods, phase_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.scaling.policy import ANY_GPU, Mix, capacity_of, pod_capacity
from enginefleet.controller.decide.scaling.state import Scaling
from enginefleet.controller.decide.scaling.steps import unmatched
from enginefleet.controller.decide.scaling.supply import Gpus, group_of_node
from enginefleet.controller.manifests.routing import SEQUENCE_POD
from enginefleet.controller.manifests.serving import TEMPLATE_VERSION, GpuChoice, deployment_name, group_label
from enginefleet.controller.views import Pod


@dataclass
class Spread:
    replicas: Counter[str] = field(default_factory=Counter)
    """The replicas of each Deployment, by name."""
    starting: dict[str, tuple[Release, GpuChoice]] = field(default_factory=dict)
    """The Deployments that start pods on chosen GPUs, by name."""
    leaving: list[Pod] = field(default_factory=list)
    """The scheduled pods that their Deployments must give up first."""


def spread_pods(
    shares: Mapping[str, int],
    history: History,
    placements: Mapping[str, Placement],
    scaling: Scaling,
    workload: Workload,
) -> Spread:
    """Turns `shares`, the replicas of each part of a release, into those of each Deployment."""
    moved = history.move.pod if history.move and history.move.outcome == "Replaced" else None
    if not (scaling.gpus and (scaling.record or workload.has_chosen_gpus)):
        return Spread(Counter(shares), leaving=[pod for pod in workload.placed if pod.name == moved])
    spreader = _Spreader(shares, history.handover, moved, scaling, workload)
    old, new = history.last_good_before if needs_old_pods(history) else None, history.deployed
    mix = scaling.mix
    if old and new and phase_of(history) is Phase.CANARY:
        spreader.spread(placements[old.id], mix)
        spreader.spread_canary(
            placements[new.id], capacity_of(mix, scaling.supplies) * (history.canary_percent or 0) / 100
        )
    elif new:
        spreader.spread(placements[new.id], mix, is_replacing=bool(old))
        if old:
            successors = [scaling.gpus.group_of(pod) for pod in workload.of(new).proven]
            spreader.spread(placements[old.id], unmatched(mix, successors, scaling.supplies), is_replacing=True)
    for name in sorted(shares.keys() - workload.names_of(old, new)):
        spreader.keep(workload.only({name}), shares[name], Counter(), scaling.gpus)
    return spreader.result


class _Spreader:
    def __init__(
        self,
        shares: Mapping[str, int],
        handover: Handover | None,
        moved: str | None,
        scaling: Scaling,
        workload: Workload,
    ) -> None:
        self._shares, self._scaling, self._workload = shares, scaling, workload
        self._handover = handover if handover and handover.is_open else None
        self._given_up = {moved, self._handover.pod if self._handover else None}
        self._taken: Mix = Counter()
        self.result = Spread(Counter(dict.fromkeys([*shares, *workload.deployments], 0)))

    def spread(self, placement: Placement, mix: Mix, *, is_replacing: bool = False) -> None:
        """Gives a release the pods of the mix. In a rollout, old pods hold its GPUs, so others as large stand in."""
        gpus, supplies = self._gpus(placement), self._scaling.supplies
        kept, count = self._keep_release(gpus, mix)
        for _ in range(count - len(kept)):
            missing = unmatched(mix, kept, supplies) if is_replacing else mix - Counter(kept)
            wanted = sorted(missing, key=lambda group: -pod_capacity(group, supplies))
            group = next((group for group in wanted if self._is_free(group, gpus)), None)
            if not group and is_replacing:
                group = self._best_free(gpus, pod_capacity(wanted[0], supplies) if wanted else 0)
            kept.append(self._start(placement, group or ANY_GPU))

    def spread_canary(self, placement: Placement, capacity: float) -> None:
        gpus = self._gpus(placement)
        kept, count = self._keep_release(gpus, Counter())
        while len(kept) < count:
            missing = capacity - capacity_of(Counter(kept), self._scaling.supplies)
            kept.append(self._start(placement, self._best_free(gpus, missing / (count - len(kept))) or ANY_GPU))

    def keep(self, own: Workload, count: int, mix: Mix, gpus: Gpus) -> list[Pod]:
        """Keeps the best `count` pods. A pending one counts only while it may yet be scheduled where it is."""
        awaited = [pod for pod in own.pending if self._handover or pod.nominated_node or not pod.unschedulable]
        pods = [*self._best_first(own.placed, mix, gpus), *awaited]
        self.result.replicas.update(pod.deployment or "" for pod in pods[:count])
        self.result.leaving += [pod for pod in pods[count:] if pod.node]
        return pods[:count]

    def _keep_release(self, gpus: Gpus, mix: Mix) -> tuple[list[GpuGroup], int]:
        """Returns the groups of the pods that the release keeps, and how many pods it should have."""
        release = gpus.placement.release
        count = sum(self._shares.get(name, 0) for name in self._workload.names_of(release))
        kept = self.keep(self._workload.of(release), count, mix, gpus)
        by_label = {group_label(group): group for group in self._scaling.supplies}
        awaited = [by_label.get(pod.metadata.labels.get(GPU_GROUP_LABEL, ""), ANY_GPU) for pod in kept if not pod.node]
        self._taken.update(awaited)
        return [*(gpus.group_of(pod) for pod in kept if pod.node), *awaited], count

    def _best_first(self, pods: Sequence[Pod], mix: Mix, gpus: Gpus) -> list[Pod]:
        """Puts first the pods that serve, then those of the mix, and then those that give the most for their price."""

        def fitness(pod: Pod) -> tuple[bool, bool]:
            return not pod.ready, pod.name in self._given_up

        def dearness(pod: Pod) -> tuple[int, float]:
            group = gpus.group_of(pod)
            return gpus.rank_of(group), gpus.price_of(group) / (pod_capacity(group, self._scaling.supplies) or 1e-9)

        def seniority(pod: Pod) -> tuple[object, ...]:
            return fitness(pod), not _has_sequences(pod), gpus.slowdown_of(pod), str(pod.scheduled_at), pod.name

        def is_outside_mix(ordered: Sequence[Pod]) -> Iterator[bool]:
            left = mix.copy()
            for group in map(gpus.group_of, ordered):
                left[group] -= 1
                yield left[group] < 0

        by_age = sorted(pods, key=seniority)
        ranked = zip(by_age, is_outside_mix(by_age), strict=True)
        return [pod for pod, _ in sorted(ranked, key=lambda entry: (fitness(entry[0]), entry[1], dearness(entry[0])))]

    def _gpus(self, placement: Placement) -> Gpus:
        assert self._scaling.gpus
        return replace(self._scaling.gpus, placement=placement)

    def _is_free(self, group: GpuGroup, gpus: Gpus) -> bool:
        return gpus.free[group] > self._taken[group]

    def _best_free(self, gpus: Gpus, capacity: float) -> GpuGroup | None:
        """Returns the cheapest free group whose pods hold this much, or else the one whose pods hold most."""
        free = [s for group, s in self._scaling.supplies.items() if s.capacity and self._is_free(group, gpus)]
        best = min(free, key=lambda supply: (max(capacity - supply.capacity, 0), supply.weight), default=None)
        return best.key if best else None

    def _start(self, placement: Placement, group: GpuGroup) -> GpuGroup:
        """Adds a pod in the group, to the runtime that serves there. Any other goes where the rollout counts it."""
        model, replicas = self._workload.model, self.result.replicas

        def fit(part: Placement) -> tuple[bool, int]:
            name = deployment_name(model, part.release)
            has = sum(count for other, count in replicas.items() if self._workload.part_name(other) == name)
            return group in map(group_of_node, part.usable_nodes.values()), self._shares.get(name, 0) - has

        release = max(placement.parts, key=fit).release
        choice = GpuChoice(group, tuple(self._scaling.too_slow) if group == ANY_GPU else ())
        if choice == GpuChoice(ANY_GPU) or release.template != TEMPLATE_VERSION:
            replicas[deployment_name(model, release)] += 1
        else:
            replicas[name := deployment_name(model, release, choice)] += 1
            self.result.starting[name] = release, choice
        self._taken[group] += 1
        return group


def _has_sequences(pod: Pod) -> bool:
    return SEQUENCE_POD.items() <= pod.metadata.labels.items()
