"""Runs the agent's steps here, with NVIDIA's compiler, the real Triton and the stand-in backend."""

import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.shell import REPOSITORY
from e2e.simulation import gpus, host, libraries
from enginefleet.api.difference import Difference
from enginefleet.engine.task import (
    BUILT_FILE,
    DIFFERENCE_FILE,
    ENGINE_DIRECTORY,
    VERIFIED_FILE,
    BuildResult,
    Task,
    VerificationResult,
)
from tests.router.tritons import _SERVER, _installed

_TRITONSERVER = """#!/bin/sh
export LD_PRELOAD={no_devices} LD_LIBRARY_PATH="$LD_LIBRARY_PATH:{python}" PATH="{root}/bin:$PATH"
export OPENBLAS_NUM_THREADS=1 NVIDIA_SIMULATION_PROCESS=$$
exec {root}/{server}/bin/tritonserver --backend-directory={backends} "$@"
"""
_BACKEND = "import sys\nsys.path.append({!r})\nfrom simulation.inside.backend import TritonPythonModel\n"
# This machine is no Triton image, so its backends are elsewhere.
_STEP = """import pathlib, runpy, sys
from enginefleet.engine.model_repository.served import backends
backends._BACKENDS_DIRECTORY = pathlib.Path(sys.argv[2])
runpy.run_module(sys.argv[1], run_name="__main__")
"""


@dataclass
class SimulatedGpu:
    directory: Path
    gpu: gpus.Gpu
    log: str = ""
    """The output of the last step."""

    def __post_init__(self):
        root, tools = _installed(), self.directory / "tools"
        (backends := tools / "backends").mkdir(parents=True)
        (backends / "python").symlink_to(root / _SERVER / "backends/python")
        (backends / "tensorrt").mkdir()
        (backends / "tensorrt/model.py").write_text(_BACKEND.format(str(REPOSITORY / "e2e")))
        libraries.compile_library(libraries.for_host, "no_devices.c", no_devices := tools / "libcuda.so")
        places = {"root": root, "server": _SERVER, "backends": backends, "python": sysconfig.get_config_var("LIBDIR")}
        (tools / "tritonserver").write_text(_TRITONSERVER.format(no_devices=no_devices, **places))
        (tools / "tritonserver").chmod(0o755)

    @property
    def engine(self) -> Path:
        return self.directory / "build" / ENGINE_DIRECTORY

    @property
    def environment(self) -> dict[str, str]:
        return host.environment(self.directory, gpus.Fixture((self.gpu,))) | {
            "PATH": f"{self.directory / 'tools'}{os.pathsep}{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": self.gpu.uuid,
        }

    def build(self, task: Task) -> BuildResult:
        assert self._run("build", task, self.directory / "build"), self.log
        return BuildResult.model_validate_json((self.engine / BUILT_FILE).read_bytes())

    def verify(self, task: Task) -> VerificationResult | None:
        """Returns the result, or None if the engine does not pass."""
        directory = self.directory / f"verify-{len([*self.directory.glob('verify-*')])}"
        if not self._run("verify", task.replace(engine=self.engine), directory):
            return None
        return VerificationResult.model_validate_json((directory / VERIFIED_FILE).read_bytes())

    def compare(self, task: Task) -> Difference:
        directory = self.directory / f"compare-{len([*self.directory.glob('compare-*')])}"
        assert self._run("step", task, directory, "comparison"), self.log
        return Difference.model_validate_json((directory / DIFFERENCE_FILE).read_bytes())

    def _run(self, step: str, task: Task, directory: Path, package: str = "") -> bool:
        directory.mkdir()
        module = f"enginefleet.engine.{package or ('model_repository' if task.revision.members else 'onnx')}.{step}"
        done = subprocess.run(
            [sys.executable, "-c", _STEP, module, self.directory / "tools/backends"],
            input=task.model_dump_json(),
            cwd=directory,
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.log = done.stdout
        return done.returncode == 0
