"""Runs an ONNX model's steps on this machine's GPU, each in a subprocess as an agent does."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import click

from enginefleet.agent.gpus.inventory import GpuDiscovery
from enginefleet.agent.sandbox.isolation import why_not_isolated
from enginefleet.agent.sandbox.runner import Sandbox
from enginefleet.api.calibration import Calibration
from enginefleet.api.gpunode import Gpu
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.engine.task import (
    CALIBRATION_FILE,
    ENGINE_DIRECTORY,
    LOAD_FILE,
    TIMING_CACHE_FILE,
    VERIFIED_FILE,
    LoadResult,
    LoadTest,
    Task,
    VerificationResult,
)
from enginefleet.formats import FORMATS
from enginefleet.serving.nvidia import Cuda, CudaError

_ONNX = FORMATS["onnx"]


def first_gpu() -> Gpu:
    """Describes the first GPU that CUDA sees."""
    try:
        uuid = Cuda().devices()[0].uuid
    except (CudaError, IndexError) as error:
        raise click.ClickException(f"the manifest's options depend on the GPU, and none was found: {error}") from error
    inventory = GpuDiscovery(Runtime(triton_image="")).inventory(0)
    if gpu := next((gpu for gpu in inventory.gpus if gpu.uuid.endswith(uuid)), None):
        return gpu
    raise click.ClickException(
        f"NVML does not describe the GPU {uuid}: {inventory.probe_failure or 'it is not listed'}"
    )


def local_sandbox(gpu: Gpu | None, timeout_seconds: int, log: Path, say: Callable[[str], None]) -> Sandbox:
    # The file is the user's own, and `docker run` grants no right to make namespaces.
    if failure := why_not_isolated():
        say(f"Building without network isolation, since {failure.message}")
    device = gpu.uuid if gpu else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return Sandbox([device], timeout_seconds, None, log, threading.Event(), lambda _, at: say(at), isolate=not failure)


class LocalSteps:
    """A search's `Steps`. No plan is compiled twice, and no setting is verified twice.

    `task` has the model's name and files. Everything is written under `scratch`.
    """

    def __init__(self, sandbox: Sandbox, scratch: Path, task: Task, gpu_class: str) -> None:
        self._sandbox, self._scratch, self._task, self._gpu_class = sandbox, scratch, task, gpu_class
        self._engines: dict[str, Path] = {}
        self._verified: dict[str, VerificationResult] = {}
        self.calibration: Calibration | None = None

    def calibrate(self) -> None:
        assert _ONNX.calibrate_step
        self.calibration = Calibration.model_validate_json(
            self._result(_ONNX.calibrate_step, self._task, CALIBRATION_FILE)
        )

    def build(self, revision: Revision, seconds: int | None = None) -> Path:
        if (key := revision.engine_key("", self._gpu_class)) not in self._engines:
            with tempfile.TemporaryDirectory(dir=self._scratch) as name:
                directory, timing_cache = Path(name), self._scratch / TIMING_CACHE_FILE
                if timing_cache.exists():
                    shutil.copy(timing_cache, directory)
                self._run(
                    _ONNX.build_step, self._on_class(revision).replace(calibration=self.calibration), directory, seconds
                )
                (directory / TIMING_CACHE_FILE).replace(timing_cache)
                self._engines[key] = (directory / ENGINE_DIRECTORY).rename(self._scratch / key)
        return self._engines[key]

    def verify(self, revision: Revision, engine: Path, seconds: int | None = None) -> VerificationResult:
        task = self._on_class(revision).replace(engine=engine)
        if (key := task.model_dump_json()) not in self._verified:
            found = self._result(_ONNX.verify_step, task, VERIFIED_FILE, seconds)
            self._verified[key] = VerificationResult.model_validate_json(found)
        return self._verified[key]

    def load(self, revision: Revision, engine: Path, load: LoadTest, seconds: int | None = None) -> LoadResult:
        assert _ONNX.load_step
        task = self._on_class(revision).replace(engine=engine, load=load, verbose=False)
        return LoadResult.model_validate_json(self._result(_ONNX.load_step, task, LOAD_FILE, seconds))

    def _on_class(self, revision: Revision) -> Task:
        task = Task.on_class(self._gpu_class, self._task.model, revision, self._task.source)
        return task.replace(verbose=self._task.verbose)

    def _result(self, module: str, task: Task, file: str, seconds: int | None = None) -> bytes:
        with tempfile.TemporaryDirectory(dir=self._scratch) as directory:
            self._run(module, task, Path(directory), seconds)
            return Path(directory, file).read_bytes()

    def _run(self, module: str, task: Task, directory: Path, seconds: int | None) -> None:
        with self._sandbox.prepare(module, directory) as child:
            child.run(task, seconds)
