"""Recognises pods that a scheduling gate, such as Kueue's, holds back from the scheduler."""

from collections.abc import Sequence
from datetime import timedelta

from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.lookups import ClusterQueueOf
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Pod
from enginefleet.controller.views.policy import Quota

_KUEUE_GATE, _QUEUE_LABEL = "kueue.x-k8s.io/admission", "kueue.x-k8s.io/queue-name"
_ADMITTED_WITHIN = timedelta(seconds=10)  # a queue with room gates every pod too, for a moment


def queue_of(pod: Pod) -> str | None:
    return pod.metadata.labels.get(_QUEUE_LABEL)


def gate_wait(pods: Sequence[Pod], context: PlanContext) -> ModelWait | None:
    """Returns a wait for the first of the pods that a scheduling gate has held for a while."""
    if not (pod := next((pod for pod in sorted(pods, key=lambda pod: pod.name) if _is_held(pod, context)), None)):
        return None
    queue = f", in the LocalQueue {queue_of(pod)}" if queue_of(pod) else ""
    gates = " and ".join(pod.scheduling_gates)
    return ModelWait(WaitReason.GATE, f"the pod {pod.name} is held by the scheduling gate {gates}{queue}")


def full_queue(pod: Pod, snapshot: ModelSnapshot, context: PlanContext) -> Quota | None:
    """Returns the quota of the Kueue ClusterQueue that the pod waits in, if only its model's pods wait there.

    Otherwise another workload would get whatever quota an old pod frees.
    """
    if not (_KUEUE_GATE in pod.scheduling_gates and (name := queue_of(pod)) and _is_held(pod, context)):
        return None
    queue = context.look_up(ClusterQueueOf(pod.metadata.namespace, name))
    pods = (found for found in snapshot.objects.values() if isinstance(found, Pod) and found.is_live)
    ours = sum(_KUEUE_GATE in other.scheduling_gates and queue_of(other) == name for other in pods)
    return queue.quota if queue and queue.is_active and 0 < queue.pending_workloads <= ours else None


def _is_held(pod: Pod, context: PlanContext) -> bool:
    since = pod.metadata.creation_timestamp
    return bool(pod.scheduling_gates and pod.is_live and since and context.has_passed(_ADMITTED_WITHIN, since))
