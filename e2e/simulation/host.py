"""The stand-in driver and TensorRT bindings for processes on this machine, with no cluster or image."""

import os
import sys
from pathlib import Path

from e2e.cluster.shell import cached, digest
from e2e.simulation import bases, libraries, packages
from e2e.simulation.gpus import PATH_VARIABLE, Fixture


def environment(directory: Path, fixture: Fixture, version: str = bases.TENSORRT_VERSION) -> dict[str, str]:
    """Variables to add for a child process. `fixture.write(directory / "gpus.json")` changes its GPUs."""
    fixture.write(directory / "gpus.json")
    rtx = cached(
        "rtx",
        digest(sys.version, *packages.RTX),
        lambda site: packages.install(site, packages.RTX, for_images=False),
    )

    def fill(site: Path) -> None:
        bases.copy_code(site)
        libraries.write_libnvinfer(site, version)
        (site / "tensorrt_bindings.py").write_text(packages.bindings_module(version))

    site = cached("bindings", digest(version, Path(__file__).parent), fill)
    return {
        PATH_VARIABLE: str(directory / "gpus.json"),
        "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", libraries.driver(), site),
        "PYTHONPATH": _prepend("PYTHONPATH", site, rtx),
    }


def _prepend(variable: str, *paths: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))
