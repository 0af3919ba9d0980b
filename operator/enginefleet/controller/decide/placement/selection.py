"""Chooses the nodes that hold a release: those with the model's pods, some spare ones, and more while pods wait."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, cached_property
from itertools import chain, islice, zip_longest

from enginefleet.api.model_status import History, Release
from enginefleet.api.names import GPU_PRICE_LABEL
from enginefleet.api.phases import SleepPhase, phase_of, sleep_phase_of
from enginefleet.api.spec.rollout import PlacementOptions
from enginefleet.api.tuning import ClassTuning
from enginefleet.controller.decide.common.pod_problems import is_unschedulable
from enginefleet.controller.decide.common.prices import Prices
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.eligibility import EligibleNode, eligible_node, is_local
from enginefleet.controller.decide.placement.node_replacement import find_replacement
from enginefleet.controller.decide.placement.packing import Packer, is_blocked
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.fleet import PoolKey
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views.memory_need import MemoryNeed

_UNPROMISING_KEPT = 2  # of each class, so that a fault stays visible and a cordoned node keeps its engine
_MAX_EXTRA_NODES = 64  # nodes added for pods that the scheduler cannot place, whatever their number
_EMPTY_NODES_CONSIDERED, _IDLE_MODELS_CONSIDERED = 4, 2
_WIDEN_EVERY = timedelta(seconds=15)


def place(
    release: Release, snapshot: ModelSnapshot, history: History, workload: Workload, searches: Sequence[ClassTuning]
) -> Placement:
    """Chooses the nodes. `searches` are those of the release that have not ended, or have a result to roll out."""
    options, chooser = snapshot.model.spec.placement or PlacementOptions(), _NodeChooser(release, snapshot, workload)
    if release.revision.is_outdated:
        name = release.revision.name
        known = chooser.eligible({*snapshot.held.get(name, ()), *(pod.node for pod in workload.running)})
        chooser.take(node for node in known if name in node.agent.interfaces)
        return Placement(release, chooser.by_name())

    replacement = find_replacement(release, history, workload, snapshot.fleet)
    if options.everywhere:
        chooser.take(chooser.eligible(node for key in chooser.pools for node in snapshot.fleet.pools[key].walk(0)))
        return Placement(
            release,
            chooser.by_name(),
            is_everywhere=True,
            short_of=frozenset(chooser.pools),
            wants_gpus=_take_better_gpus(chooser, release, workload),
            replacement=replacement,
        )

    chooser.take(chooser.eligible(pod.node for pod in workload.running))
    has_pods = set(chooser.nodes)
    to_come = _pods_to_come(release, history, workload, has_pods) + (replacement.slots if replacement else 0)
    if release.sharing and to_come and not workload.is_asleep:
        chooser.take_best_shared(min(to_come, _MAX_EXTRA_NODES), workload)
    short_of = frozenset(key for key in chooser.pools if not chooser.take_spares(key, options.spare_nodes, has_pods))
    lacks_room = not chooser.make_room(to_come)
    if lacks_room and sleep_phase_of(history) is SleepPhase.WAKING:
        idle = snapshot.idle_models[:_IDLE_MODELS_CONSIDERED]
        chooser.take(chooser.eligible(pod.node for model in idle for pod in model.pods[:1]))
    wants_better = _take_better_gpus(chooser, release, workload)
    wants_idle = _take_searchers(chooser, searches)
    stuck = 0 if history.is_handing_over else _extra_nodes(workload.of(release))
    # While pods move, a node that has just lost its pod is about to get another.
    is_moving = phase_of(history).is_rolling_out or workload.pending or len(workload.live) < workload.wanted_replicas
    staying = (
        min(len(set(snapshot.held.get(release.revision.name, ())) - chooser.nodes.keys()), _MAX_EXTRA_NODES)
        if is_moving
        else 0
    )
    chooser.take(islice(chooser.candidates(chooser.pools), max(stuck, staying, not chooser.promising)))
    if not chooser.promising:  # its agent then says what the engine waits for
        chooser.take(islice(chooser.candidates(chooser.pools, may_be_crowded=True), 1))
    return Placement(
        release,
        chooser.by_name(),
        short_of=short_of,
        wants_gpus=lacks_room or bool(stuck) or wants_better or wants_idle,
        replacement=replacement,
    )


def nodes_to_pack(release: Release, snapshot: ModelSnapshot, workload: Workload) -> list[EligibleNode]:
    return _NodeChooser(release, snapshot, workload).nodes_to_pack()


def _memory_need(release: Release, snapshot: ModelSnapshot, workload: Workload) -> MemoryNeed:
    """Until the revision is measured, what the model's earlier revision took is the best guess."""
    fleet, name, spec = snapshot.fleet, release.revision.name, snapshot.model.spec
    measured = {entry.name: entry.memory_mib for entry in snapshot.model.status.gpu_classes if entry.memory_mib}
    for node in islice(sorted(fleet.gpu_nodes.keys() & snapshot.held.get(name, ())), _MAX_EXTRA_NODES):
        reports = (fleet.gpu_nodes[node].engines.get((name, gpu_class)) for _, gpu_class in fleet.pools_of(node))
        measured |= {report.gpu_class: report.memory_mib for report in reports if report and report.memory_mib}
    is_for_load = spec.autoscaling and len(workload.of(release).placed) >= spec.least_replicas
    return replace(MemoryNeed.of_release(release), measured=measured, apart_from=release.name if is_for_load else None)


def _take_better_gpus(chooser: "_NodeChooser", release: Release, workload: Workload) -> bool:
    """Takes nodes with free GPUs that pods may grow or move to. Returns whether a pod waits for a preferred class."""
    if workload.model.spec.autoscaling:
        for key in chooser.pools:
            chooser.take_cheapest_free(key)
        return False
    better = _better_classes(release, [chooser.nodes[pod.node] for pod in workload.placed if pod.node in chooser.nodes])
    for key in (key for key in chooser.pools if key[1] in better):
        if not any(node.free_slots and _has_class(node, key) for node in chooser.promising):
            chooser.take(islice(chooser.candidates([key], only_free=True), 1))
    return bool(better)


def _take_searchers(chooser: "_NodeChooser", unsettled: Sequence[ClassTuning]) -> bool:
    """Takes a node with an idle GPU for each search, or for its result's rollout. Returns whether one lacks it."""
    chooser.take(chooser.eligible(record.node for record in unsettled if record.node))
    found = [chooser.take_idle(record.name) for record in unsettled]
    return not all(found)


def _better_classes(release: Release, nodes: Sequence[EligibleNode]) -> list[str]:
    """Returns the classes that the release prefers to that of one of these nodes."""
    preferred, used = release.preferred_classes, {engine.gpu_class for node in nodes for engine in node.wanted}
    return preferred[
        : max((preferred.index(name) if name in preferred else len(preferred) for name in used), default=0)
    ]


def _pods_to_come(release: Release, history: History, workload: Workload, usable_nodes: set[str]) -> int:
    replicas = workload.wanted_replicas
    unplaced = replicas - sum(pod.node in usable_nodes for pod in workload.placed)
    replaces_pods = release != history.last_good_before and workload.without(release).placed
    return max(unplaced, 0) + bool(replaces_pods and not workload.of(release).has_unproven_pods)


def _extra_nodes(workload: Workload) -> int:
    """Returns how many nodes to add for unschedulable pods. The number doubles the longer they wait.

    A node may have a free GPU but no memory, or may lose each GPU that becomes free to another pod.
    """
    waiting = [pod.scheduled_at for pod in workload.pending if is_unschedulable(pod, workload.context)]
    since, extra = min(filter(None, waiting), default=None), 2 * len(waiting)
    while since and extra < _MAX_EXTRA_NODES and workload.context.has_passed(_WIDEN_EVERY, since):
        since, extra = since + _WIDEN_EVERY, 2 * extra
    return min(extra, _MAX_EXTRA_NODES)


class _NodeChooser:
    """Collects the chosen nodes, and examines as few of the fleet's as it can."""

    def __init__(self, release: Release, snapshot: ModelSnapshot, workload: Workload) -> None:
        revision, self._fleet, self._held = release.revision, snapshot.fleet, snapshot.held
        self._release, self._seed = release, zlib.crc32(snapshot.model.metadata.uid.encode())
        self._prices = Prices(snapshot.settings.gpu_prices)
        need = _memory_need(release, snapshot, workload)
        self._eligible_node = cache(lambda name: eligible_node(snapshot.fleet, name, release, need))
        self.nodes: dict[str, EligibleNode] = {}
        self.pools = sorted(
            key
            for key, pool in self._fleet.pools.items()
            if key[0] == revision.runtime_name and revision.gpus.admits(pool.sample.product, pool.sample.sm)
        )

    @cached_property
    def _holding_model(self) -> list[EligibleNode]:
        """The nodes that hold any of the model's revisions, best first. They have its source, and often its engines."""
        held = self._held.get(self._release.revision.name, ())
        return sorted(
            self.eligible({node for nodes in self._held.values() for node in nodes}),
            key=lambda node: (
                not all(engine.is_ready for engine in node.wanted),
                not any(engine.report for engine in node.wanted),
                node.name not in held,
                not node.free_slots,
                node.name,
            ),
        )

    @property
    def promising(self) -> list[EligibleNode]:
        return [node for node in self.nodes.values() if node.is_promising]

    def by_name(self) -> dict[str, EligibleNode]:
        return dict(sorted(self.nodes.items()))

    def eligible(self, names: Iterable[str]) -> Iterator[EligibleNode]:
        return filter(None, map(self._eligible_node, names))

    def take(self, nodes: Iterable[EligibleNode]) -> None:
        for node in nodes:
            self.nodes[node.name] = node

    def take_spares(self, key: PoolKey, count: int, has_pods: set[str]) -> bool:
        """Takes nodes of this pool until `count` of them have no pod. Returns whether there were enough."""
        have = sum(node.name not in has_pods and _has_class(node, key) for node in self.promising)
        found = list(islice(self.candidates([key]), max(count - have, 0)))
        self.take(found)
        is_enough = have + len(found) >= count
        others = (
            self._of_class(key) if not is_enough else (node for node in self._holding_model if _has_class(node, key))
        )
        unpromising = {node.name: node for node in others if not (node.is_promising or node.name in has_pods)}
        self.take(sorted(unpromising.values(), key=lambda node: not node.wanted)[: min(count, _UNPROMISING_KEPT)])
        return is_enough

    def nodes_to_pack(self) -> list[EligibleNode]:
        """Returns the nodes that hold the model, all whose GPUs are shared already, and a few empty ones."""
        in_use = {node.name: node for node in (*self._holding_model, *self.eligible(sorted(self._fleet.shares)))}
        for key in self.pools:
            empty = (node for node in self._from_pool(key, True) if node.free_slots and node.name not in in_use)
            in_use |= {node.name: node for node in islice(empty, _EMPTY_NODES_CONSIDERED)}
        return list(in_use.values())

    def take_best_shared(self, pods: int, workload: Workload) -> None:
        """Takes the nodes of the best shared GPUs for these pods."""
        # A node that is dropped forgets why it cannot verify the engine, and would be chosen again.
        self.take(node for node in self._holding_model if is_blocked(node) and not node.is_crowded)
        packer = Packer(self._release, self.nodes_to_pack(), workload)
        for _ in range(pods):
            if spot := packer.best():
                packer.take(spot)
                self.take([spot.node])

    def take_cheapest_free(self, key: PoolKey) -> None:
        """Takes the pool's cheapest node with a free GPU, unless one as cheap is taken."""

        def price(name: str) -> float:
            return self._prices.of(key[1], self._fleet.nodes[name].labels.get(GPU_PRICE_LABEL))

        taken = (node.name for node in self.promising if node.free_slots and _has_class(node, key))
        to_beat = min(map(price, taken), default=math.inf)
        holding = (node.name for node in self._holding_model if _has_class(node, key))
        free = chain(holding, self._fleet.pools[key].walk(self._seed, only_free=True))
        cheaper = sorted((name for name in free if name in self._fleet.nodes and price(name) < to_beat), key=price)
        self.take(islice((node for node in self.eligible(cheaper) if node.is_promising and node.free_slots), 1))

    def take_idle(self, gpu_class: str) -> bool:
        """Takes a node with an idle GPU of this class, unless one is taken. Returns whether there is one."""
        others = self.candidates([key for key in self.pools if key[1] == gpu_class], only_free=True)
        nodes = chain(self.promising, islice(others, _MAX_EXTRA_NODES))
        self.take(found := list(islice((node for node in nodes if node.has_idle_gpu(gpu_class)), 1)))
        return bool(found)

    def make_room(self, pods: int) -> bool:
        """Takes nodes, of the preferred classes first, until they have GPUs for these pods. Returns whether they do."""
        preferred = [key for name in self._release.preferred_classes for key in self.pools if key[1] == name]
        for pools in [*(preferred[: rank + 1] for rank in range(len(preferred))), self.pools]:
            room = sum(node.free_slots for node in self.promising if any(_has_class(node, key) for key in pools))
            candidates = self.candidates(pools, only_free=True)
            while room < pods and (node := next(candidates, None)):
                self.take([node])
                room += node.free_slots
            if room >= pods:
                return True
        return False

    def candidates(
        self, pools: list[PoolKey], *, only_free: bool = False, may_be_crowded: bool = False
    ) -> Iterator[EligibleNode]:
        """Yields the promising nodes not yet taken: those that hold the model, and then one of each class in turn."""
        holding = (node for node in self._holding_model if any(_has_class(node, key) for key in pools))
        others = chain.from_iterable(zip_longest(*(self._from_pool(key, only_free) for key in pools)))
        seen = set()
        for node in chain(holding, others):
            is_new = node and node.name not in self.nodes and node.name not in seen
            has_room = node and (node.free_slots or not only_free) and (may_be_crowded or not node.is_crowded)
            if node and is_new and has_room and node.is_promising:
                seen.add(node.name)
                yield node

    def _of_class(self, key: PoolKey) -> Iterator[EligibleNode]:
        return chain((node for node in self._holding_model if _has_class(node, key)), self._from_pool(key, False))

    def _from_pool(self, key: PoolKey, only_free: bool) -> Iterator[EligibleNode]:
        for node in self.eligible(self._fleet.pools[key].walk(self._seed, only_free=only_free)):
            yield node
            skipped = next((engine.skipped for engine in node.engines if engine.gpu_class == key[1]), None)
            if skipped and not is_local(skipped):  # every other node of the class would be skipped too
                return


def _has_class(node: EligibleNode, key: PoolKey) -> bool:
    return any(engine.gpu_class == key[1] for engine in node.engines)
