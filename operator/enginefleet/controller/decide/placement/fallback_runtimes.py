"""Decides which GPUs are left to a fallback runtime."""

from collections.abc import Sequence

from enginefleet.api.gpunode import AgentReport, Gpu
from enginefleet.api.model_status import Release
from enginefleet.api.names import RUNTIME_LABEL
from enginefleet.api.revision import Revision
from enginefleet.controller.fleet import Fleet
from enginefleet.controller.views import GpuNodeView, Role


def gpus_left_to(release: Release, gpus: Sequence[Gpu], gpu_node: GpuNodeView) -> Sequence[Gpu]:
    """Returns those of one node's GPUs that no earlier runtime serves. One with no agent there serves none."""
    if not (earlier := [gpu_node.agents[name] for name in release.revision.after if name in gpu_node.agents]):
        return gpus
    if release.dra:
        return [gpu for gpu in gpus if all(_rules_out(agent, gpu) for agent in earlier)]
    # The device plugin may give a pod any of them, so a runtime that cannot serve one serves none.
    return gpus if all(any(_rules_out(agent, gpu) for gpu in gpus) for agent in earlier) else []


def awaits_earlier_runtime(fleet: Fleet, node: str, revision: Revision) -> bool:
    """Whether an earlier runtime's agent has yet to report here. The first to report must not decide the runtime."""
    silent = set(revision.after) - fleet.agents(node).keys() if revision.after else None
    return bool(
        silent and any(pod.metadata.labels.get(RUNTIME_LABEL) in silent for pod in fleet.pods_on(node, Role.AGENT))
    )


def _rules_out(agent: AgentReport, gpu: Gpu) -> bool:
    """Whether the runtime cannot use the GPU's SM or driver. A transient fault moves no model to another runtime."""
    return any(seen.uuid == gpu.uuid and seen.problem and seen.is_sound for seen in agent.gpus)
