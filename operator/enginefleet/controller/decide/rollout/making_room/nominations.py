"""Keeps a GPU that one of a model's pods frees for another of its pods, and from other pending pods.

The scheduler leaves room on a node for a pod whose `status.nominatedNodeName` names it. Every version but 1.34 clears
that field each time that it fails to place the pod, so it is set again whenever it is missing.
"""

from collections.abc import Iterator, Sequence

from enginefleet.api.model_status import Handover
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.making_room.fit import fits
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Pod, Role


def nominate(
    handover: Handover | None,
    deployed: Sequence[Placement],
    placements: Sequence[Placement],
    workload: Workload,
    snapshot: ModelSnapshot,
) -> list[tuple[Pod, str | None]]:
    """Returns the nominations that must change.

    `placements` are those of the `deployed` release, whose pods come first, and of the last good one.
    """
    waiting = [(pod, placement) for placement in placements for pod in workload.of(placement.release).pending]
    gone = [pod.metadata.uid for pod in [*workload.stopping, *snapshot.pods(Role.HOLDER)]]
    chosen: dict[str, str] = {}
    for name, leaving, entitled in _freed_gpus(handover, deployed, placements, workload):
        for pod, placement in sorted(
            waiting, key=lambda entry: (entry[1] not in deployed, entry[0].nominated_node != name)
        ):
            node = placement.usable_nodes.get(name) if placement in entitled and pod.name not in chosen else None
            # A nomination keeps all of a pod's requests from others, so it is only for one that will use them.
            if node and fits(pod, node.node, [*gone, *leaving], snapshot.fleet, workload.context):
                chosen[pod.name] = name
                break
    # Two pods that are nominated for one GPU keep each other out.
    wanted = [
        (pod, chosen.get(pod.name)) for pod, _ in waiting if pod.name in chosen or pod.nominated_node in chosen.values()
    ]
    return [(pod, node) for pod, node in wanted if pod.nominated_node != node]


def _freed_gpus(
    handover: Handover | None, deployed: Sequence[Placement], placements: Sequence[Placement], workload: Workload
) -> Iterator[tuple[str, list[str], Sequence[Placement]]]:
    """Yields each node where a GPU may come free, the UIDs of pods yet to stop there, and who may have the GPU."""
    new_releases, last_good = [part.release for part in deployed], [part for part in placements if part not in deployed]
    if stopping := workload.without(*new_releases).stopping:
        yield from ((pod.node, [], placements) for pod in stopping)
    elif handover and handover.is_open and handover.node:
        leaving = [pod.metadata.uid for pod in workload.placed if pod.name == handover.pod and not handover.freed_at]
        yield handover.node, leaving, placements
    elif handover and last_good:
        # If the new pod is evicted, the last good release gets its GPU back.
        new = workload.only(workload.names_of(*new_releases))
        unproven = [pod for pod in new.running if pod.node == handover.node and pod not in new.proven]
        if unproven or any(pod.has_ended for pod in new.pods):
            yield handover.node, [pod.metadata.uid for pod in unproven], last_good
