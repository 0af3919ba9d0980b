"""Finds a GPU or quota that a stopping pod is about to free for a new pod, so that no serving pod has to stop."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import chain, islice

from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.placement.eligibility import EligibleNode, eligible_node
from enginefleet.controller.decide.placement.scheduling import could_ever_fit
from enginefleet.controller.decide.rollout.making_room.fit import counts_ended_pods, fits, is_within
from enginefleet.controller.decide.rollout.making_room.obstruction import (
    NODE_LOOKUPS_AT_ONCE,
    Successor,
    refusing_quotas,
)
from enginefleet.controller.lookups import PodsMatching, PodsNominatedFor, PodsOn
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Pod, Role

_LONGEST_WAIT = timedelta(minutes=15)  # more than a language model's pod may take for its streams
_STUCK_AFTER = timedelta(seconds=30)  # past the end of its grace period


def wait_for_stopping_pod(
    successor: Successor, workload: Workload, snapshot: ModelSnapshot, pods: int = 1
) -> ModelWait | None:
    """Returns a wait if stopping pods will free room for this many `pods` like the successor."""
    if successor.quota_refusal:
        message = _quota_coming_free(successor, workload, snapshot)
    else:
        coming = list(_gpus_coming_free(successor, workload, snapshot))
        message = coming[0] if len(coming) >= pods else None
    return ModelWait(WaitReason.STOPPING_POD, message) if message else None


def wait_for_all_pending(successor: Successor, workload: Workload, snapshot: ModelSnapshot) -> ModelWait | None:
    """Returns a wait only if room is coming free for all pending pods. Otherwise the user must hear of the lack."""
    pending = len(workload.of(successor.placement.release).pending)
    return wait_for_stopping_pod(successor, workload, snapshot, max(pending, 1))


def _gpus_coming_free(successor: Successor, workload: Workload, snapshot: ModelSnapshot) -> Iterator[str]:
    """Yields a message for each further pod that will fit."""
    context, release, ours = workload.context, successor.placement.release, {pod.metadata.uid for pod in workload.pods}
    nodes = list(islice(_candidate_nodes(successor, snapshot), NODE_LOOKUPS_AT_ONCE))
    found = [(node, context.look_up(PodsOn(node.name)) or []) for node in nodes]
    waited_since = _waited_since(workload)
    if _has_been_overtaken([pod for _, pods in found for pod in pods], successor.pod.scheduled_at or waited_since):
        return
    for node, pods in found:
        leaving = [pod for pod in pods if pod.demands.gpus and _stops_soon(pod, context)]
        # The wait goes on for the moment between the pod's end and the scheduler's next try.
        if not (leaving or waited_since):
            continue
        uids = [pod.metadata.uid for pod in leaving]
        if not fits(successor.pod, node.node, uids, snapshot.fleet, context):
            continue
        # The scheduler keeps room for these: another model's successor, or a pod that has preempted the stopping one.
        promised = [pod for pod in context.look_up(PodsNominatedFor(node.name)) or [] if pod.metadata.uid not in ours]
        taken = sum(pod.demands.gpus for pod in (*pods, *promised) if pod.metadata.uid not in uids)
        gpu = f"a GPU ({' or '.join(engine.gpu_class for engine in node.wanted)}) on {node.name}"
        why = f"is coming free: {leaving[0].named_for(workload.model.namespace)} is stopping" if leaving else "is free"
        yield from [f"{gpu} {why}"] * ((_gpus_of(node, successor) - taken) // release.revision.gpus_per_pod)


def _candidate_nodes(successor: Successor, snapshot: ModelSnapshot) -> Iterator[EligibleNode]:
    """Yields the nodes to look at, first those where a Triton pod is stopping.

    Other pods are not watched, so they are looked for only on nodes that have the engine.
    """
    fleet, placement = snapshot.fleet, successor.placement
    watched = (name for name, pods in fleet.pods.items() if any(_is_stopping_server(pod) for pod in pods.values()))
    known = sorted(watched, key=lambda name: (name not in placement.usable_nodes, name))
    for name in dict.fromkeys(chain(known, placement.usable_nodes)):
        node = placement.nodes.get(name) or eligible_node(fleet, name, placement.release)
        if not (node and node.is_promising and could_ever_fit(successor.pod, node.node)):
            continue
        staying = sum(pod.demands.gpus for pod in fleet.pods_on(name, Role.SERVER) if pod.is_live)
        can_serve = placement.doomed_classes.isdisjoint(engine.gpu_class for engine in node.wanted)
        if can_serve and len(node.wanted) == len(node.engines) and staying < _gpus_of(node, successor):
            yield node


def _quota_coming_free(successor: Successor, workload: Workload, snapshot: ModelSnapshot) -> str | None:
    context, namespace, pod = workload.context, workload.model.namespace, successor.pod
    quotas, others = refusing_quotas(successor, workload), context.look_up(PodsMatching(namespace, "")) or []
    if is_within(quotas, pod.demands) or counts_ended_pods(quotas, others, pod.demands):
        # Kubernetes takes a moment to count again, and a ReplicaSet that was refused takes a while to try again.
        return "the quota has room, and the new pod is yet to be created" if _waited_since(workload) else None
    nodes = successor.placement.usable_nodes
    has_gpu = any(node.free_slots and could_ever_fit(pod, node.node) for node in nodes.values())
    for other in others:
        if _stops_soon(other, context) and is_within(quotas, pod.demands, leaving=other.demands):
            node = nodes.get(other.node)
            if has_gpu or (node and fits(pod, node.node, [other.metadata.uid], snapshot.fleet, context)):
                return f"quota for a GPU is coming free: {other.named_for(namespace)} is stopping"
    return None


def _gpus_of(node: EligibleNode, successor: Successor) -> int:
    release = successor.placement.release
    if release.dra and node.shared:  # only memory limits the pods, which `fits` accounts for
        return node.node.devices("pods")
    return sum(len(engine.gpus) for engine in node.wanted) if release.dra else node.node.devices(release.gpu_resource)


def _is_stopping_server(pod: Pod) -> bool:
    return bool(pod.metadata.deletion_timestamp) and pod.role == Role.SERVER and not pod.has_ended


def _stops_soon(pod: Pod, context: PlanContext) -> bool:
    """Whether the pod is stopping, and is neither slow nor stuck. `deletionTimestamp` is the grace period's end."""
    end = pod.metadata.deletion_timestamp
    return end is not None and end - context.now <= _LONGEST_WAIT and not context.has_passed(_STUCK_AFTER, end)


def _has_been_overtaken(pods: Sequence[Pod], since: datetime | None) -> bool:
    """Whether another team's pod has taken a GPU since the wait began.

    Where jobs queue for GPUs, one is always stopping and the next takes its place, so waiting would never end.
    """
    foreign = (pod for pod in pods if pod.demands.gpus and not pod.role)
    return since is not None and any(pod.scheduled_at and pod.scheduled_at > since for pod in foreign)


def _waited_since(workload: Workload) -> datetime | None:
    waiting = workload.model.status.waiting
    if not (waiting and waiting.reason == WaitReason.STOPPING_POD):
        return None
    return None if workload.context.has_passed(_LONGEST_WAIT, waiting.since) else waiting.since
