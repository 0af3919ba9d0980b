"""Describes the use of each shared GPU for the agent's report. It does no I/O."""

from collections.abc import Callable, Mapping

from enginefleet.agent.allocation.choice import GpuAllocations, GpuContainer, TimeSlices
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.api.gpunode import GpuUse

_STEP_MIB = 1024  # a finer figure would cause a status write at every probe


def gpu_use(
    allocations: GpuAllocations,
    inventory: Inventory,
    is_ours: Callable[[GpuContainer], bool],
    earlier: Mapping[str, GpuUse],
) -> dict[str, GpuUse]:
    """Returns the use of each time-sliced or claimed GPU. A figure that the probe lacks is kept from `earlier`."""
    used_mib = {uuid: use.used_mib for uuid, use in earlier.items()} | _used_mib(inventory)

    def use_of(uuid: str) -> GpuUse:
        containers = [container for container in allocations.containers if container.gpu_uuid == uuid]
        slices = allocations.slices.get(uuid, TimeSlices())
        return GpuUse(
            slices=slices.total,
            taken_slices=slices.taken,
            pods=sorted({container.pod_key for container in containers}),
            used_mib=0 if all(map(is_ours, containers)) else used_mib.get(uuid, 0),
        )

    return {uuid: use_of(uuid) for uuid in sorted({*allocations.slices, *allocations.claimed})}


def _used_mib(inventory: Inventory) -> dict[str, int]:
    free = inventory.free_bytes
    used = {gpu.uuid: max(gpu.memory_mib - (free[gpu.uuid] >> 20), 0) for gpu in inventory.gpus if gpu.uuid in free}
    return {uuid: -(-mib // _STEP_MIB) * _STEP_MIB for uuid, mib in used.items()}
