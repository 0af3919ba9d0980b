"""The GPU memory that serving pods may yet take, and that work beside them is known to need."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from enginefleet.agent.allocation.choice import GpuAllocations, GpuContainer, GpuMemoryBudget
from enginefleet.agent.assigned import AssignedEngine, EngineId
from enginefleet.agent.cache.disk import list_directory
from enginefleet.agent.cache.published import REVISIONS_DIRECTORY
from enginefleet.agent.cache.records import EngineManifest, manifests_in
from enginefleet.api.gpunode import Assignment
from enginefleet.api.names import revision_stem


class GpuMemoryTracker:
    def __init__(self, cache_root: Path) -> None:
        self._cache_root = cache_root
        self._assignments: Sequence[Assignment] = ()
        self._manifests: list[EngineManifest] | None = None
        self._needs: dict[tuple[EngineId, str], int] = {}

    def refresh(self, assignments: Sequence[Assignment], unmet: Collection[AssignedEngine]) -> None:
        """`assignments` are those of all runtimes."""
        self._assignments, self._manifests = assignments, None
        owed = {(order.key, order.circumstances) for order in unmet}
        self._needs = {key: needed for key, needed in self._needs.items() if key in owed}

    def note_need(self, order: AssignedEngine, needed_bytes: int) -> None:
        self._needs[order.key, order.circumstances] = needed_bytes

    def budget(self, order: AssignedEngine, allocations: GpuAllocations | None) -> GpuMemoryBudget:
        promised, unknown = Counter[str](), set()
        for manifest in () if allocations else self._published():  # any of them may be what runs there
            for uuid in manifest.verified_gpus:
                promised[uuid] = max(promised[uuid], (manifest.verified.measurements.memory_mib or 0) << 20)
        for tenant in allocations.tenants if allocations else ():
            if tenant.is_triton and (needed := recorded_need(tenant, self._published(), self._assignments)):
                promised[tenant.gpu_uuid] += needed
            else:
                unknown.add(tenant.gpu_uuid)
        return GpuMemoryBudget(promised, unknown, self._needs.get((order.key, order.circumstances), 0))

    def _published(self) -> list[EngineManifest]:
        """By every runtime, since the pod on a GPU may be another's."""
        if self._manifests is None:
            runtimes = [path for path in list_directory(self._cache_root) if path.is_dir()]
            self._manifests = [found for path in runtimes for found in manifests_in(path / REVISIONS_DIRECTORY)]
        return self._manifests


def recorded_need(tenant: GpuContainer, manifests: Sequence[EngineManifest], assignments: Sequence[Assignment]) -> int:
    """The kubelet gives a pod's name and no labels, so this is the most that any revision of its model needs."""
    foreign = {job.revision.name for job in assignments if job.namespace != tenant.namespace}
    candidates = [
        (len(stem), manifest.verified.measurements.memory_mib or 0)
        for manifest in manifests
        if tenant.gpu_uuid in manifest.verified_gpus and manifest.revision not in foreign
        if tenant.pod.startswith(f"{(stem := revision_stem(manifest.revision))}-")
    ]
    return max(candidates, default=(0, 0))[1] << 20
