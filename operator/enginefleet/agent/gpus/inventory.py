"""Keeps a current list of the node's GPUs, each checked against the runtime."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from enginefleet.agent.gpus.compatibility import NvmlDevice, SoftwareStack, incompatibility, without_memory_pools
from enginefleet.api.gpunode import Gpu
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Json
from enginefleet.api.spec.accelerators import gpu_class_name
from enginefleet.diagnosis import Failure, Reason
from enginefleet.serving.nvidia import MPS_VARIABLE, WITHOUT_MPS, NewerCuda, forward_compatibility

_PROBE_TIMEOUT_SECONDS = 60
_GRACE_SECONDS = 20
RECHECK_SECONDS = 3


@dataclass(frozen=True)
class Inventory:
    """The node's driver and GPUs at one moment, with the problems that were found."""

    tensorrt: str | None = None
    driver: str | None = None
    gpus: list[Gpu] = field(default_factory=list)
    free_bytes: Mapping[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    probe_failure: Problem | None = None
    """The failure of a probe that is still in its grace period. The GPUs that it hid are listed as last seen."""
    uuids_by_minor: Mapping[int, str] = field(default_factory=dict)

    def usable(self, gpu_class: str, *, by_this_runtime: bool = True) -> list[Gpu]:
        """Returns the GPUs of a class that this runtime can use, or without `by_this_runtime`, all the healthy ones."""
        of_class = (gpu for gpu in self.gpus if gpu.gpu_class == gpu_class)
        return [gpu for gpu in of_class if (not gpu.problem if by_this_runtime else gpu.is_sound)]

    def with_hidden_gpus_of(self, earlier: "Inventory") -> "Inventory":
        """Returns this inventory, plus the healthy GPUs of `earlier` that a failed probe has hidden."""
        seen = {gpu.uuid: gpu for gpu in self.gpus}
        hidden = {gpu.uuid: gpu for gpu in earlier.gpus if gpu.is_sound and _is_hidden(seen.get(gpu.uuid))}
        if not (self.probe_failure and hidden):
            return replace(self, probe_failure=None)
        return replace(
            self,
            driver=self.driver or earlier.driver,
            gpus=list((seen | hidden).values()),
            uuids_by_minor={**earlier.uuids_by_minor, **self.uuids_by_minor},
            problems=self.problems if self.probe_failure in self.problems else [*self.problems, self.probe_failure],
        )


def _is_hidden(gpu: Gpu | None) -> bool:
    return gpu is None or bool(gpu.problem and gpu.problem.transient)


class GpuDiscovery:
    """Runs the probes, and caches their results."""

    def __init__(self, runtime: Runtime, last_seen: Inventory | None = None) -> None:
        self._runtime = runtime
        self._image: Json | None = None
        self._passed: dict[tuple[str, str], Json] = {}
        self._newer_cuda: dict[tuple[str, str], NewerCuda | None] = {}
        self._inventory = last_seen or Inventory()
        self._failing_since: float | None = None
        self._after_a_fault = False
        self._discovered_at = float("-inf")

    def inventory(self, max_age_seconds: float) -> Inventory:
        """Returns the inventory, probing again if it is older than `max_age_seconds`."""
        if self._inventory.probe_failure:
            max_age_seconds = min(max_age_seconds, RECHECK_SECONDS)
        if time.monotonic() - self._discovered_at > max_age_seconds:
            self._inventory = self._with_grace_period(self._discover())
            self._discovered_at = time.monotonic()
        return self._inventory

    def expire(self) -> None:
        """Makes the next call probe again."""
        self._discovered_at = float("-inf")

    def recheck(self, uuids: Collection[str]) -> None:
        """Discards the cached checks of these GPUs, after a job has failed on them."""
        self._passed = {key: answer for key, answer in self._passed.items() if key[0] not in uuids}
        self._after_a_fault = True
        self.expire()

    def _with_grace_period(self, found: Inventory) -> Inventory:
        """Keeps the GPUs that a failed probe hides, unless it keeps failing or confirms why a job has just failed."""
        now = time.monotonic()
        is_confirmed = self._after_a_fault and any(problem.reason == Reason.GPU_LOST for problem in found.problems)
        if is_confirmed or now - (self._failing_since or now) >= _GRACE_SECONDS:
            found = replace(found, probe_failure=None)
        inventory = found.with_hidden_gpus_of(self._inventory)
        self._failing_since = (self._failing_since or now) if inventory.probe_failure else None
        self._after_a_fault = False
        return inventory

    def _discover(self) -> Inventory:
        image, problems = self._check_image()
        nvml = _run_probe("nvml", Scope.NODE)
        if isinstance(nvml, Problem):
            return Inventory(image["tensorrt"], problems=[nvml, *problems], probe_failure=nvml)
        unread = [Problem.from_log(error, Stage.CHECK, Scope.GPU) for error in nvml["errors"]]
        problems += unread
        devices = [NvmlDevice(**described) for described in nvml["gpus"]]
        if not devices and not problems:
            problems.append(
                Problem.of(Reason.DRIVER_NOT_VISIBLE, "the driver shows no GPU to the agent", scope=Scope.NODE)
            )
        stack = SoftwareStack(nvml["driver"], nvml["cuda"], self._runtime.tensorrt_version, image["cuda_major"])
        gpus = [self._check(device, stack) for device in devices]
        failed = [*unread, *(gpu.problem for gpu in gpus if gpu.problem and gpu.problem.transient)]
        return Inventory(
            tensorrt=image["tensorrt"],
            driver=stack.driver,
            gpus=gpus,
            free_bytes={device.uuid: device.free_bytes for device in devices if device.free_bytes is not None},
            problems=problems,
            probe_failure=failed[0] if failed else None,
            uuids_by_minor={device.minor: device.uuid for device in devices if device.minor is not None},
        )

    def _check_image(self) -> tuple[Json, list[Problem]]:
        image = self._image or _run_probe("runtime", Scope.NODE)
        if isinstance(image, Problem):
            broken = Problem.from_failure(
                Failure(Reason.RUNTIME_BROKEN, image.message, image.evidence), scope=Scope.NODE
            )
            return {"tensorrt": None, "cuda_major": 0}, [broken]
        self._image = image
        if message := _version_mismatch(image, self._runtime):
            return image, [Problem.of(Reason.RUNTIME_BROKEN, message, scope=Scope.NODE)]
        return image, []

    def _check(self, device: NvmlDevice, stack: SoftwareStack) -> Gpu:
        gpu = Gpu(
            uuid=device.uuid,
            product=device.product,
            sm=device.sm,
            gpu_class=gpu_class_name(device.product, device.sm, platform.machine()),
            memory_mib=(device.total_bytes or 0) >> 20,
            driver_mib=-(-(device.reserved_bytes or 0) >> 20) or None,
            mig_profile=device.product.rpartition(" ")[2] if device.uuid.startswith("MIG-") else None,
            vgpu=device.vgpu,
            exclusive=device.exclusive and not _can_join_mps(),
            unified_memory=device.unified_memory,
        )
        key, alone = (device.uuid, stack.driver), {"CUDA_VISIBLE_DEVICES": device.uuid, **WITHOUT_MPS}
        if stack.driver_is_too_old:
            newer = self._newer_cuda[key] = self._newer_cuda.get(key) or forward_compatibility(os.environ | alone)
            stack = replace(stack, driver_cuda=newer.version) if newer else stack
        # On an exclusive GPU, our context would be refused, or would keep a starting pod out.
        kind = "attributes" if device.exclusive else "cuda"
        cuda = incompatibility(device, stack) or self._passed.get(key) or _run_probe(kind, Scope.GPU, **alone)
        if isinstance(cuda, Problem):
            return gpu.replace(problem=cuda)
        self._passed[key] = cuda
        pools = cuda["memory_pools"]
        return gpu.replace(memory_pools=pools, limitation=None if pools else without_memory_pools(device))


def _can_join_mps() -> bool:
    """Whether the MPS control daemon's socket is where CUDA looks for it."""
    return MPS_VARIABLE in os.environ and Path(os.environ[MPS_VARIABLE], "control").exists()


def _run_probe(kind: str, scope: Scope, **environment: str) -> Json | Problem:
    """Runs one probe in a new process, and returns its answer or the reason for its failure."""
    command = [sys.executable, "-m", "enginefleet.agent.gpus.probe", kind]
    try:
        probe = subprocess.run(
            command, env=os.environ | environment, capture_output=True, errors="replace", timeout=_PROBE_TIMEOUT_SECONDS
        )
        if probe.returncode:
            return Problem.from_log(probe.stderr, Stage.CHECK, scope)
        answer: Json = json.loads(probe.stdout.strip().rpartition("\n")[2])
    except subprocess.TimeoutExpired:
        message = f"the driver did not answer in {_PROBE_TIMEOUT_SECONDS} seconds"
        return Problem.of(Reason.GPU_LOST, message, scope=scope)
    except (OSError, ValueError) as error:
        return Problem.of(Reason.UNKNOWN, f"the {kind} probe gave no answer: {error}", scope=Scope.NODE)
    return answer


def _version_mismatch(described: Json, runtime: Runtime) -> str | None:
    """Says which version from `builder_image.describe_image` differs from the chart's, if any does."""
    versions = (
        ("TensorRT-LLM", described["tensorrt_llm"], runtime.tensorrt_llm_version),
        ("TensorRT", described["tensorrt"], runtime.tensorrt_version),
    )
    for library, found, declared in versions:
        if found != declared:
            return f"the builder image has {library} {found or 'none'}, but the chart says {declared or 'none'}"
    return None
