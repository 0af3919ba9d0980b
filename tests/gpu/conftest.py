"""These tests need a real NVIDIA GPU. docs/project/development.md says how to run them."""

import shlex
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

import enginefleet
from enginefleet.agent.gpus.inventory import GpuDiscovery, Inventory
from enginefleet.agent.sandbox.isolation import why_not_isolated
from enginefleet.agent.sandbox.runner import Sandbox
from enginefleet.api.gpunode import Gpu
from enginefleet.api.runtime import Runtime


@pytest.fixture(scope="session")
def runtime() -> Runtime:
    """This machine's TensorRT, or without one the chart's default, to hold the GPUs against."""
    default = Runtime(triton_image="local", tensorrt_version="10.16.1.11")
    return default.replace(tensorrt_version=GpuDiscovery(default).inventory(0).tensorrt or default.tensorrt_version)


@pytest.fixture(scope="session")
def inventory(runtime: Runtime) -> Inventory:
    return GpuDiscovery(runtime).inventory(0)


@pytest.fixture(scope="session")
def gpu(inventory: Inventory) -> Gpu:
    usable = [gpu for gpu in inventory.gpus if not gpu.problem]
    assert usable, f"no usable GPU: {[*inventory.problems, *(gpu.problem for gpu in inventory.gpus)]}"
    return usable[0]


@pytest.fixture
def workspace() -> Iterator[Path]:
    """A directory that the sandbox's unprivileged user can enter, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.fixture
def sandbox(gpu: Gpu, workspace: Path, monkeypatch: pytest.MonkeyPatch) -> Sandbox:
    # The sandbox drops PYTHONPATH and may not read this checkout, so its Python gets copies.
    site = workspace / "site"
    shutil.copytree(Path(enginefleet.__file__).parent, site / "enginefleet")
    shutil.copy(Path(__file__).with_name("kernels.py"), site)
    python = workspace / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(site))} exec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr("enginefleet.agent.sandbox.runner.sys", type("sys", (), {"executable": str(python)}))
    log, can_isolate = workspace / "log", not why_not_isolated()
    return Sandbox([gpu.uuid], 900, None, log, threading.Event(), lambda *_: None, isolate=can_isolate)
