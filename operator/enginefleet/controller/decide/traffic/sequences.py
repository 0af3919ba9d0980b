"""Decides which pod keeps the state of a repository's sequences.

Every unary request that may reach a stateful model goes to one pod, the sequence pod, which a label marks. The label
moves only once nothing can reach the earlier pod. Otherwise a sequence could lose a step to the new pod, and then get
an answer from the earlier one that looks right but lacks that step.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from enginefleet.api.interface import Interface, ModelInterface
from enginefleet.api.model_status import History
from enginefleet.api.names import MODEL_UID_LABEL, RELEASE_LABEL
from enginefleet.api.spec.repository import ENSEMBLE, ONNX_RUNTIME, TENSORRT
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.manifests.routing import SEQUENCE_POD, SEQUENCES_LABEL, Routing, Sequences
from enginefleet.controller.views import Pod
from enginefleet.controller.views.raw import parse_unix_time

_POLL_INTERVAL = timedelta(seconds=0.5)


@dataclass(frozen=True)
class SequencePodChoice:
    labels: Sequence[tuple[Pod, Mapping[str, str]]] = ()
    """The labels to set on the pods that become, or stop being, the sequence pod."""
    why_vacant: str | None = None
    """Why no pod becomes the sequence pod, although one is ready."""


def sequences_of(interfaces: Iterable[Interface | None]) -> Sequences | None:
    """Returns None unless a model is stateful. A model counts as stateless only if it is so in every release."""
    repositories = [{model.name: model for model in found.models or []} for found in interfaces if found]
    idle = [model.sequence_idle_seconds for models in repositories for model in models.values()]
    if not any(idle):
        return None
    names = {name for models in repositories for name in models}
    names -= {name for models in repositories for name in models if _may_keep_state(name, models)}
    return Sequences(math.ceil(max(filter(None, idle))), tuple(sorted(names)))


def _may_keep_state(name: str, models: Mapping[str, ModelInterface]) -> bool:
    """Whether a request to this model may reach state. Backends that run code can call any model of the repository."""
    model = models[name]
    if model.backend == ENSEMBLE:
        return any(_may_keep_state(step, models) for step in model.steps or [])
    return bool(model.sequence_idle_seconds) or model.backend not in (TENSORRT, ONNX_RUNTIME)


def choose_sequence_pod(history: History, routing: Routing, routers: Routers, workload: Workload) -> SequencePodChoice:
    if not routing.sequences:
        return SequencePodChoice()
    context, drain = workload.context, timedelta(seconds=workload.model.spec.rollout.drain_seconds)
    uid = workload.model.metadata.uid  # no request reaches the pods of a deleted model of this name
    pods = [pod for pod in workload.running if pod.metadata.labels.get(MODEL_UID_LABEL, uid) == uid]
    established = [pod for pod in pods if routing.is_established(pod.metadata.labels.get(RELEASE_LABEL))]
    deployed = workload.names_of(history.deployed)
    ready = [pod for pod in established if pod.is_live and pod.ready]
    # A pod of the new release, and the oldest, is the least likely to be stopped next.
    ready.sort(key=lambda pod: (workload.part_name(pod.deployment) not in deployed, pod.ready_at, pod.name))
    state_expiry = timedelta(seconds=routing.sequences.idle_seconds) + drain
    candidates = [pod for pod in ready if not (left := _left_at(pod)) or context.has_passed(state_expiry, left)]

    def may_stay(pod: Pod) -> bool:
        if pod.is_live:
            return pod in established and (pod.ready or not candidates)
        return pod.ready and not routers.are_in_front  # its clients' own connections still lead to it

    if active := [pod for pod in pods if SEQUENCE_POD.items() <= pod.metadata.labels.items()]:
        staying = next(filter(may_stay, active), None)
        now = {SEQUENCES_LABEL: str(math.ceil(context.now.timestamp()))}
        return SequencePodChoice([(pod, now) for pod in active if pod is not staying])
    if not candidates:
        return SequencePodChoice(
            why_vacant="each ready pod may still have the state of old sequences" if ready else None
        )
    # A pod that is stopping and no longer ready has shut down, or has lost its node.
    earlier = (_left_at(pod) for pod in pods if pod.is_live or pod.ready)
    if any(left and not context.has_passed(drain, left) for left in earlier) and not routers.have_no_sequence_pod:
        context.run_again_in(_POLL_INTERVAL)
        return SequencePodChoice(why_vacant="requests may still reach the pod that had the state of sequences")
    return SequencePodChoice([(candidates[0], SEQUENCE_POD)])


def _left_at(pod: Pod) -> datetime | None:
    """Returns when the pod stopped being the sequence pod."""
    return parse_unix_time(pod.metadata.labels.get(SEQUENCES_LABEL, ""))
