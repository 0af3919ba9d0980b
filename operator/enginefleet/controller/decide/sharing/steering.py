"""Tells the scheduler which node to prefer for each pod that shares a GPU, and tells other models of that choice.

The scheduler spreads pods, and knows neither their GPU memory nor their load. So such a pod is created with a
scheduling gate, which is lifted together with the preference. The scheduler still has the last word.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from enginefleet.api.model_status import History
from enginefleet.api.phases import phase_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.eligibility import EligibleNode
from enginefleet.controller.decide.placement.packing import Packer, Spot
from enginefleet.controller.decide.placement.scheduling import could_ever_fit
from enginefleet.controller.decide.placement.shared.room import SharedGpu
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.sharing.moves import may_be_consolidated
from enginefleet.controller.fleet import Share, ShareState
from enginefleet.controller.manifests.serving import TEMPLATE_VERSION
from enginefleet.controller.views import Pod

_ENGINE_AWAITED_FOR = timedelta(seconds=60)
_REFUSED_AFTER = timedelta(seconds=3)  # so that pods are not made in a tight loop where each is refused
_POLL_INTERVAL = timedelta(seconds=2)
_MOST_PODS_EXPECTED = 64


@dataclass
class Steering:
    ungated: list[tuple[Pod, str | None]] = field(default_factory=list)
    """The pods whose gate is lifted, each with the node that it should prefer."""
    shares: defaultdict[str, list[Share]] = field(default_factory=lambda: defaultdict(list))
    """By node, the model's pods that are on shared GPUs or are expected there."""
    preferred_gpus: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By release, the GPUs that its next pods should get on nodes that have several."""
    unadmitted: list[Pod] = field(default_factory=list)
    """The pods that wait on a time-sliced GPU."""
    refused: list[Pod] = field(default_factory=list)
    """Those among them that got a GPU with no room, and must be scheduled again."""


def steer(
    placements: Sequence[Placement], history: History, nominations: Sequence[tuple[Pod, str | None]], workload: Workload
) -> Steering:
    """Plans the pods of all the model's releases. The first placement is the newest release's."""
    steerer = _Steerer(history, {pod.name: node or "" for pod, node in nominations}, workload)
    for placement in placements:
        steerer.note_placed(placement)
        steerer.steer_pending(placement, is_newest=placement is placements[0])
    known = workload.only(workload.names_of(*(placement.release for placement in placements)))
    steerer.result.ungated += [(pod, None) for pod in workload.pending if pod.awaits_steering and pod not in known.pods]
    return steerer.result


class _Steerer:
    def __init__(self, history: History, nominations: dict[str, str], workload: Workload) -> None:
        self._history, self._nominations, self._workload = history, nominations, workload
        self._model = workload.model.namespace, workload.model.short_name
        self.result = Steering()

    def note_placed(self, placement: Placement) -> None:
        context, move = self._workload.context, self._history.move
        leaving = move.pod if move and move.outcome != "CalledOff" else None
        usual = ShareState.MOVABLE if may_be_consolidated(self._history, self._workload) else ShareState.FIXED
        for pod in self._workload.of(placement.release).placed:
            if not ((node := placement.nodes.get(pod.node)) and node.shared):
                continue
            for gpu in node.shared.gpus_of(pod.metadata.namespace, pod.name):
                self._note(pod.name, ShareState.LEAVING if pod.name == leaving else usual, node, gpu)
            if pod.metadata.uid in node.shared.waiting:
                context.run_again_in(_POLL_INTERVAL)
                self.result.unadmitted.append(pod)
            # The pods of an earlier template neither wait nor avoid a full node, so deleting them would not help.
            is_refused = pod.metadata.uid in node.shared.refused and placement.release.template == TEMPLATE_VERSION
            if is_refused and context.has_passed(_REFUSED_AFTER, pod.scheduled_at or context.now):
                self.result.refused.append(pod)

    def steer_pending(self, placement: Placement, *, is_newest: bool) -> None:
        own = self._workload.of(placement.release)
        for pod in own.pending:
            self._keep_promised_room(pod, placement)
        pods = [pod for pod in own.pending if not (pod.unschedulable or self._nominated_node(pod))]
        to_come = self._pods_to_create(placement) if is_newest else 0
        if not (placement.release.sharing and (pods or to_come)):
            return
        packer = Packer(placement.release, placement.nodes.values(), self._workload)
        for pod in sorted(pods, key=lambda pod: (pod.awaits_steering, pod.name)):
            spot = self._spot_for(pod, packer, placement)
            self._expect(pod.name, spot, packer, placement)
            if pod.awaits_steering and (not spot or spot.node.name in placement.usable_nodes):
                self.result.ungated.append((pod, spot.node.name if spot else None))
        for _ in range(min(to_come, _MOST_PODS_EXPECTED)):
            self._expect("", packer.best(), packer, placement)

    def _spot_for(self, pod: Pod, packer: Packer, placement: Placement) -> Spot | None:
        if not pod.awaits_steering:
            return packer.best(lambda node: node.name == pod.preferred_node)
        may_wait = self._may_wait_for_engine(pod)

        def is_allowed(node: EligibleNode) -> bool:
            return (may_wait or node.name in placement.usable_nodes) and could_ever_fit(pod, node.node)

        return packer.best(is_allowed)

    def _may_wait_for_engine(self, pod: Pod) -> bool:
        """Whether the pod can wait for the best node to get its engine, since no request is waiting for the pod."""
        workload, history = self._workload, self._history
        is_growing = workload.model.spec.autoscaling and not (phase_of(history).is_rolling_out or workload.is_moving)
        if history.last_good and (is_growing or not workload.available):
            return False
        return not workload.context.has_passed(
            _ENGINE_AWAITED_FOR, pod.metadata.creation_timestamp or workload.context.now
        )

    def _pods_to_create(self, placement: Placement) -> int:
        workload, own = self._workload, self._workload.of(placement.release)
        is_next = workload.without(placement.release).placed and not (own.pending or own.has_unproven_pods)
        is_replacing = is_next and not self._history.failed_rollout and len(own.live) < workload.replicas
        return max(workload.replicas - len(workload.live), 0) + bool(is_replacing)

    def _nominated_node(self, pod: Pod) -> str:
        return self._nominations.get(pod.name, pod.nominated_node)

    def _keep_promised_room(self, pod: Pod, placement: Placement) -> None:
        """A nomination keeps a slice from other pods, and this keeps the memory from other models'."""
        if not (name := self._nominated_node(pod)):
            return
        self.result.ungated += [(pod, name)] if pod.awaits_steering else []
        if (node := placement.nodes.get(name)) and node.shared:
            gpus = [gpu for gpu in node.shared.gpus if gpu.resource == node.need.resource]
            gpu = max(gpus, key=lambda gpu: sum(other.memory_mib for other in gpu.occupants if other.is_leaving))
            self._note(pod.name, ShareState.PROMISED, node, gpu)

    def _expect(self, pod: str, spot: Spot | None, packer: Packer, placement: Placement) -> None:
        if not spot:
            return
        packer.take(spot)
        self._note(pod, ShareState.EXPECTED, spot.node, spot.gpu)
        if len(spot.node.agent.gpus) > 1:
            self.result.preferred_gpus[placement.release.id].append(spot.gpu.gpu.uuid)

    def _note(self, pod: str, state: ShareState, node: EligibleNode, gpu: SharedGpu) -> None:
        mib, load = node.need.mib_on(gpu.gpu, node.gpu_node), self._workload.pod_load
        self.result.shares[node.name].append(Share(*self._model, pod, state, gpu.gpu, mib, load))
