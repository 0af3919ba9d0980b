"""Keep a current, checked list of the node's GPUs."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from enginefleet.agent.fitness import Device, Stack, unfit, without_memory_pools
from enginefleet.api.accelerators import gpu_class_name
from enginefleet.api.gpunode import Gpu
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Json
from enginefleet.diagnosis import Reason

_PROBE_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Inventory:
    tensorrt: str | None = None
    driver: str | None = None
    gpus: list[Gpu] = field(default_factory=list)
    free_bytes: Mapping[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def usable(self, gpu_class: str, *, by_this_runtime: bool = True) -> list[Gpu]:
        of_class = (gpu for gpu in self.gpus if gpu.gpu_class == gpu_class)
        return [gpu for gpu in of_class if (not gpu.problem if by_this_runtime else gpu.is_sound)]


class Surveyor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._image: Json | None = None
        self._passed: dict[tuple[str, str], Json] = {}
        self._inventory = Inventory()
        self._surveyed_at = float("-inf")

    def inventory(self, max_age_seconds: float) -> Inventory:
        if time.monotonic() - self._surveyed_at > max_age_seconds:
            self._inventory = self._survey()
            self._surveyed_at = time.monotonic()
        return self._inventory

    def distrust(self, uuids: Collection[str]) -> None:
        """Check these GPUs afresh, as after a fault on them."""
        self._passed = {key: answer for key, answer in self._passed.items() if key[0] not in uuids}
        self._surveyed_at = float("-inf")

    def _survey(self) -> Inventory:
        image, problems = self._check_image()
        nvml = _ask("nvml")
        if isinstance(nvml, Problem):
            return Inventory(image["tensorrt"], problems=[nvml, *problems])
        problems += [Problem.from_log(error, Stage.CHECK) for error in nvml["errors"]]
        devices = [Device(**described) for described in nvml["gpus"]]
        if not devices and not problems:
            problems.append(Problem.of(Reason.DRIVER_NOT_VISIBLE, "the driver shows no GPU to the agent"))
        stack = Stack(nvml["driver"], nvml["cuda"], self._runtime.tensorrt_version, image["cuda_major"])
        return Inventory(
            tensorrt=image["tensorrt"],
            driver=stack.driver,
            gpus=[self._check(device, stack) for device in devices],
            free_bytes={device.uuid: device.free_bytes for device in devices if device.free_bytes is not None},
            problems=problems,
        )

    def _check_image(self) -> tuple[Json, list[Problem]]:
        image = self._image or _ask("runtime")
        if isinstance(image, Problem):
            return {"tensorrt": None, "cuda_major": 0}, [Problem.of(Reason.RUNTIME_BROKEN, image.message)]
        self._image = image
        versions = (
            ("TensorRT-LLM", image["tensorrt_llm"], self._runtime.tensorrt_llm_version),
            ("TensorRT", image["tensorrt"], self._runtime.tensorrt_version),
        )
        for library, found, declared in versions:
            if found != declared:
                message = f"the builder image has {library} {found or 'none'}, but the chart says {declared or 'none'}"
                return image, [Problem.of(Reason.RUNTIME_BROKEN, message)]
        return image, []

    def _check(self, device: Device, stack: Stack) -> Gpu:
        gpu = Gpu(
            uuid=device.uuid,
            product=device.product,
            sm=device.sm,
            gpu_class=gpu_class_name(device.product, device.sm, platform.machine()),
            memory_mib=(device.total_bytes or 0) >> 20,
            mig_profile=device.product.rpartition(" ")[2] if device.uuid.startswith("MIG-") else None,
            vgpu=device.vgpu,
        )
        key = (device.uuid, stack.driver)
        cuda = unfit(device, stack) or self._passed.get(key) or _ask("cuda", CUDA_VISIBLE_DEVICES=device.uuid)
        if isinstance(cuda, Problem):
            return gpu.replace(problem=cuda)
        self._passed[key] = cuda
        pools = cuda["memory_pools"]
        return gpu.replace(memory_pools=pools, limitation=None if pools else without_memory_pools(device))


def _ask(question: str, **environment: str) -> Json | Problem:
    command = [sys.executable, "-m", "enginefleet.agent.probe", question]
    try:
        probe = subprocess.run(
            command,
            env=os.environ | environment,
            capture_output=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Problem.of(Reason.GPU_LOST, f"the driver did not answer in {_PROBE_TIMEOUT_SECONDS} seconds")
    if probe.returncode:
        return Problem.from_log(probe.stderr, Stage.CHECK)
    answer: Json = json.loads(probe.stdout.splitlines()[-1])
    return answer
