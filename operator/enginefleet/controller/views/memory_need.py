"""The GPU memory that a Triton pod needs on a GPU that others use too."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from enginefleet.api.gpunode import Gpu
from enginefleet.api.model_status import Release
from enginefleet.api.names import SHARING_LABEL
from enginefleet.controller.views.gpu_node import GpuNodeView
from enginefleet.controller.views.pod import Pod

UNMEASURED_MIB = 1024
"""What counts for an engine that has no figure: a CUDA context, with room for a small model."""


@dataclass(frozen=True, slots=True)
class MemoryNeed:
    revision: str
    resource: str | None
    """The device plugin's resource that the pod asks for. It is None with DRA."""
    shares: bool
    given_mib: int | None = None
    """The spec's `sharing.memoryMiB`."""
    measured: Mapping[str, int] = field(default_factory=dict)
    """By GPU class, what other nodes have measured. It stands in until this node has its own figure."""
    apart_from: str | None = None
    """A release whose pods this one must not join on a GPU, since it would add no capacity there."""

    @classmethod
    def of_release(cls, release: Release) -> Self:
        resource, sharing = None if release.dra else release.gpu_resource, release.sharing
        return cls(release.revision.name, resource, bool(sharing), sharing.memory_mib if sharing else None)

    @classmethod
    def of_pod(cls, pod: Pod) -> Self:
        label = pod.metadata.labels.get(SHARING_LABEL, "")
        resource = next((name for name in pod.demands.limits if name.startswith("nvidia.com/")), None)
        return cls(pod.revision or "", resource, bool(label), int(label) if label.isdecimal() else None)

    def mib_on(self, gpu: Gpu, gpu_node: GpuNodeView) -> int:
        if not (self.shares or self.resource):  # its claim is for the whole GPU
            return gpu.usable_mib
        report = gpu_node.engines.get((self.revision, gpu.gpu_class))
        elsewhere = self.measured.get(gpu.gpu_class) or max(self.measured.values(), default=UNMEASURED_MIB)
        measured = (report and report.memory_mib) or elsewhere
        # The figure errs high, and an engine that was verified on a GPU fits there alone.
        return self.given_mib or min(measured, gpu.usable_mib or measured)
