"""Finds the idle models of a namespace that must fall asleep early, so that a model that wakes gets their room."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from enginefleet.api.model_status import History
from enginefleet.api.phases import SleepPhase, sleep_phase_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.making_room.fit import counts_ended_pods, fits, is_within
from enginefleet.controller.decide.rollout.making_room.obstruction import (
    NODE_LOOKUPS_AT_ONCE,
    Successor,
    find_successor,
    refusing_quotas,
)
from enginefleet.controller.lookups import PodsMatching
from enginefleet.controller.snapshot import ModelSnapshot, Sleeper
from enginefleet.controller.views import Pod, Role

_POLL_INTERVAL = timedelta(seconds=2)
_ENGINE_AWAITED_FOR = timedelta(seconds=30)


@dataclass(frozen=True)
class RoomRequest:
    asked: Mapping[str, datetime] = field(default_factory=dict)
    """The models that should fall asleep, each with the time since which it must have been idle."""
    nominations: Sequence[tuple[Pod, str | None]] = ()
    is_under_way: bool = False


def room_from_idle_models(
    history: History, placement: Placement | None, workload: Workload, snapshot: ModelSnapshot
) -> RoomRequest:
    """Makes room for one pod at a time, of a model that wakes and finds none."""
    woken_at = history.sleep.woken_at if history.sleep and sleep_phase_of(history) is SleepPhase.WAKING else None
    if not (woken_at and placement and snapshot.sleepers) or len(workload.placed) >= workload.needed_replicas:
        return RoomRequest()
    workload.context.run_again_in(_POLL_INTERVAL)  # other models' idle times are not watched
    # Two pods that are nominated for one GPU keep each other out, so waking models take turns.
    if any(other.is_making_room for other in snapshot.sleepers):
        return RoomRequest(nominations=[(pod, None) for pod in workload.pending if pod.nominated_node])
    for part in placement.parts:
        own = workload.of(part.release)
        if successor := find_successor(part, own, own.asked_replicas, snapshot, is_withheld=False):
            if successor.quota_refusal:
                return _for_quota(successor, workload, snapshot)
            may_wait = not workload.context.has_passed(_ENGINE_AWAITED_FOR, woken_at)
            return _for_gpu(successor, workload, snapshot, may_wait=may_wait)
    return RoomRequest()


def _for_gpu(successor: Successor, workload: Workload, snapshot: ModelSnapshot, *, may_wait: bool) -> RoomRequest:
    placement, pod = successor.placement, successor.pod
    nodes = dict(placement.usable_nodes)
    nodes |= {node.name: node for node in placement.working_nodes if may_wait and node.is_promising}
    asleep = _pods_of_sleeping(snapshot)

    def fits_without(name: str, models: Sequence[Sleeper]) -> bool | None:
        stopping = (other for other in snapshot.fleet.pods_on(name, Role.SERVER) if not other.is_live)
        leaving = [other.metadata.uid for other in (*stopping, *asleep, *(p for each in models for p in each.pods))]
        return fits(pod, nodes[name].node, leaving, snapshot.fleet, workload.context)

    def request(name: str, models: Sequence[Sleeper]) -> RoomRequest:
        if workload.context.lacks_lookups or name not in placement.usable_nodes:
            return RoomRequest()
        return RoomRequest(_asked(models), [(pod, name)] * (pod.nominated_node != name), is_under_way=True)

    coming = dict.fromkeys([pod.nominated_node, *(other.node for other in asleep)])
    if name := next((name for name in coming if name in nodes and fits_without(name, [])), None):
        return request(name, [])
    # The models are taken in the order of their idleness, until those of one node make enough room together.
    taken: dict[str, list[Sleeper]] = {}
    for sleeper in snapshot.idle_models:
        for name in sorted({other.node for other in sleeper.pods} & nodes.keys()):
            models = taken[name] = [*taken.get(name, []), sleeper]
            if fits_without(name, models):
                for spared in reversed(models):
                    rest = [model for model in models if model is not spared]
                    models = rest if fits_without(name, rest) else models
                return request(name, models) if models else RoomRequest()
        if len(workload.context.pending_lookups) >= NODE_LOOKUPS_AT_ONCE:
            break
    return RoomRequest()


def _for_quota(successor: Successor, workload: Workload, snapshot: ModelSnapshot) -> RoomRequest:
    quotas, demands = refusing_quotas(successor, workload), successor.pod.demands
    counted = workload.context.look_up(PodsMatching(workload.model.namespace, "")) or []

    def frees_enough(pods: Sequence[Pod]) -> bool:
        return any(is_within(quotas, demands, leaving=pod.demands) for pod in pods)

    leaving = [*_pods_of_sleeping(snapshot), *(pod for pod in counted if not pod.is_live)]
    is_coming = is_within(quotas, demands) or counts_ended_pods(quotas, counted, demands) or frees_enough(leaving)
    if is_coming or workload.context.lacks_lookups:
        return RoomRequest()
    return RoomRequest(_asked([sleeper for sleeper in snapshot.idle_models if frees_enough(sleeper.pods)][:1]))


def _pods_of_sleeping(snapshot: ModelSnapshot) -> list[Pod]:
    return [pod for sleeper in snapshot.sleepers if sleeper.is_asleep for pod in sleeper.pods]


def _asked(models: Sequence[Sleeper]) -> dict[str, datetime]:
    return {model.name: model.idle_since for model in models if model.idle_since}
