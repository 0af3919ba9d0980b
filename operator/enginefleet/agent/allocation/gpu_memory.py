"""Works out how much GPU memory the serving pods may still take, and how much a job beside them needs."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from enginefleet.agent.allocation.choice import GpuAllocations, GpuContainer, GpuMemoryBudget
from enginefleet.agent.assigned import AssignedEngine, EngineId
from enginefleet.agent.cache.disk import list_directory
from enginefleet.agent.cache.published import REVISIONS_DIRECTORY
from enginefleet.agent.cache.records import EngineManifest, manifests_in
from enginefleet.api.gpunode import AdmittedPod, Assignment, GpuNodeSpec
from enginefleet.api.names import revision_stem


class GpuMemoryTracker:
    """Builds memory budgets from the admitted pods, the engines' measurements and jobs that ran out of memory."""

    def __init__(self, cache_root: Path) -> None:
        self._cache_root = cache_root
        self._assignments: Sequence[Assignment] = ()
        self._admitted: dict[str, AdmittedPod] = {}
        self._manifests: list[EngineManifest] | None = None
        self._needs: dict[tuple[EngineId, str], int] = {}

    def refresh(self, spec: GpuNodeSpec, unmet: Collection[AssignedEngine]) -> None:
        """Takes the spec, which covers all runtimes, and forgets the needs of engines that are no longer pending."""
        self._assignments, self._manifests = spec.revisions, None
        self._admitted = {f"{pod.namespace}/{pod.name}": pod for pod in spec.admitted}
        pending = {(assigned.key, assigned.retry_key) for assigned in unmet}
        self._needs = {key: needed for key, needed in self._needs.items() if key in pending}

    def record_need(self, assigned: AssignedEngine, needed_bytes: int) -> None:
        self._needs[assigned.key, assigned.retry_key] = needed_bytes

    def budget(self, assigned: AssignedEngine, allocations: GpuAllocations | None) -> GpuMemoryBudget:
        containers = allocations.containers if allocations else ()
        reserved, unknown = Counter[str](), set()
        for key in self._admitted.keys() - {container.pod_key for container in containers}:
            reserved.update(dict.fromkeys(self._admitted[key].gpus, self._admitted[key].memory_mib << 20))
        promised = set(reserved)
        for manifest in () if allocations else self._published():  # any of these may be serving
            for uuid in set(manifest.verified_gpus) - promised:
                reserved[uuid] = max(reserved[uuid], (manifest.verified.measurements.memory_mib or 0) << 20)
        for container in containers:
            if needed := self._need_of(container):
                reserved[container.gpu_uuid] += needed
            else:
                unknown.add(container.gpu_uuid)
        return GpuMemoryBudget(reserved, unknown, self._needs.get((assigned.key, assigned.retry_key), 0), promised)

    def is_ours(self, container: GpuContainer) -> bool:
        """Whether the container is the Triton of one of our models. Anyone may name a container `triton`."""
        return self._need_of(container) is not None

    def _need_of(self, container: GpuContainer) -> int | None:
        if not container.is_triton:
            return None
        if admitted := self._admitted.get(container.pod_key):
            return admitted.memory_mib << 20
        return recorded_need(container, self._published(), self._assignments)

    def _published(self) -> list[EngineManifest]:
        """Returns the manifests of every runtime, since the pod on a GPU may belong to another runtime."""
        if self._manifests is None:
            runtimes = [path for path in list_directory(self._cache_root) if path.is_dir()]
            self._manifests = [found for path in runtimes for found in manifests_in(path / REVISIONS_DIRECTORY)]
        return self._manifests


def recorded_need(
    container: GpuContainer, manifests: Sequence[EngineManifest], assignments: Sequence[Assignment]
) -> int | None:
    """Returns the GPU memory that a Triton container needs: 0 if it was not measured, and None if no model matches.

    The kubelet gives a pod's name but no labels, so this is the most that any revision of its model needs.
    """
    other_namespaces = {
        assignment.revision.name for assignment in assignments if assignment.namespace != container.namespace
    }
    candidates = [
        (len(stem), manifest.verified.measurements.memory_mib or 0)
        for manifest in manifests
        if container.gpu_uuid in manifest.verified_gpus and manifest.revision not in other_namespaces
        if container.pod.startswith(f"{(stem := revision_stem(manifest.revision))}-")
    ]
    return max(candidates)[1] << 20 if candidates else None
