"""Builds the parts of the agent's report that describe its published engines and their pods. It does no I/O."""

from enginefleet.agent.allocation.choice import GpuAllocations
from enginefleet.agent.assigned import AssignedEngine
from enginefleet.agent.cache.artifacts import CacheEntry
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.api.gpunode import EngineReport, EngineState


def ready_engine(assigned: AssignedEngine, manifest: EngineManifest, cached: CacheEntry | None) -> EngineReport:
    """Describes a published engine. It has a digest only if peers can copy it from the cache."""
    return EngineReport(
        revision=manifest.revision,
        gpu_class=manifest.gpu_class,
        state=EngineState.READY,
        since=manifest.verified_at,
        origin=manifest.origin,
        digest=cached.digest if cached and assigned.owner in cached.owners else None,
        build_seconds=manifest.build_seconds,
        **dict(manifest.verified.measurements),
    )


def pod_classes(inventory: Inventory, allocations: GpuAllocations) -> dict[str, str]:
    """Returns each Triton pod's GPU class, on a node that has more than one class."""
    classes = {gpu.uuid: gpu.gpu_class for gpu in inventory.gpus}
    if len(set(classes.values())) < 2:
        return {}
    serving = (
        container for container in allocations.containers if container.is_triton and container.gpu_uuid in classes
    )
    return {container.pod_key: classes[container.gpu_uuid] for container in serving}
