"""What a model's status says about shared GPUs: those that it runs on, and how sharing bears on its failures."""

from collections.abc import Sequence

from enginefleet.api.model_status import FailureInfo
from enginefleet.api.shared_gpus import SharedGpuStatus
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.placement.shared.report import gpu_status
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.status.decisions import Decisions
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS

_MAX_GPUS = 16
_PODS_ON_ONE_GPU_IF_SMALL = 3
_FOR_LACK_OF_GPUS = (Reason.UNSCHEDULABLE, Reason.WAKE_TIMED_OUT, WaitReason.DOWNTIME)


def shared_gpus(decisions: Decisions) -> list[SharedGpuStatus] | None:
    model = decisions.snapshot.model
    gpus = {
        (pod.node, gpu.gpu.uuid): gpu
        for placement in decisions.placements
        for pod in decisions.workload.of(placement.release).placed
        if (node := placement.nodes.get(pod.node)) and node.shared
        for gpu in node.shared.gpus_of(model.namespace, pod.name)
    }
    before = model.status.shared_gpus or []
    return [gpu_status(key[0], gpus[key], before, model.namespace) for key in sorted(gpus)[:_MAX_GPUS]] or None


def too_little_memory(target: Placement | None) -> str | None:
    """Returns a warning if `sharing.memoryMiB` is less than verification measured."""
    sharing = target.release.sharing if target else None
    if not (target and sharing and sharing.memory_mib):
        return None
    mib, name = max(((mib, name) for name, mib, _ in _measured(target)), default=(0, ""))
    if mib <= sharing.memory_mib:
        return None
    return (
        f"sharing.memoryMiB is {sharing.memory_mib}, and the engine took {mib} MiB on {name} at its largest shapes. "
        "This model or a neighbour may run out of GPU memory"
    )


def with_sharing_advice(failures: Sequence[FailureInfo], placement: Placement | None) -> list[FailureInfo]:
    """Explains a lack of GPUs by their memory, which the scheduler's message cannot."""
    return [_advised(each, placement) if placement and each.reason in _FOR_LACK_OF_GPUS else each for each in failures]


def _advised(failure: FailureInfo, placement: Placement) -> FailureInfo:
    nodes, release = placement.usable_nodes.values(), placement.release
    if not nodes or any(node.free_slots for node in nodes):
        return failure
    needs = [node.shared.mib_on(gpu, node.need) for node in nodes if node.shared for gpu in node.shared.gpus]
    if needs and (release.sharing or not release.dra):
        message = f"no shared GPU has room for a pod of {min(needs)} MiB: {failure.message}"
        remedy = f"`kubectl get gpunodes` shows each shared GPU's memory. {failure.remedy}"
        return failure.replace(message=message, remedy=remedy)
    small = [(mib, usable) for _, mib, usable in _measured(placement) if mib * _PODS_ON_ONE_GPU_IF_SMALL <= usable]
    if not small or release.sharing or FORMATS[release.revision.format].has_many_streams:
        return failure
    advice = f"The model needs only {min(small)[0]} of a GPU's {min(small)[1]} MiB, so set sharing.enabled: true"
    return failure.replace(remedy=f"{advice}, as docs/sharing.md says, on it and on others like it. {failure.remedy}")


def _measured(placement: Placement) -> list[tuple[str, int, int]]:
    """Returns the class of each verified engine, the memory that it took, and the memory that its GPU has."""
    return [
        (name, engine.report.memory_mib, engine.gpus[0].usable_mib)
        for name, engines in placement.classes.items()
        for engine in engines
        if engine.report and engine.report.memory_mib
    ]
