"""Python packages for the simulated images, fetched on this machine so that the builds need no network."""

import sys
import tomllib
import zipfile
from collections.abc import Sequence
from pathlib import Path

from e2e.cluster.shell import REPOSITORY, cached, digest, run

IMAGE_PYTHON = "3.11"
RTX = ("tensorrt-rtx-cu13-libs==1.7.1.116", "tensorrt-rtx-cu13-bindings==1.7.1.116")

_GLIBC_MINOR = 36  # Debian 12's.
_UV = (sys.executable, "-m", "uv", "pip")
_FOR_IMAGES = (f"--python-version={IMAGE_PYTHON}", f"--python-platform=x86_64-manylinux_2_{_GLIBC_MINOR}")
_CONSTRAINTS = REPOSITORY / "constraints.txt"


def pinned(name: str) -> str:
    """The requirement in constraints.txt, so that a stand-in uses the product's version."""
    return next(line for line in _CONSTRAINTS.read_text().splitlines() if line.startswith(f"{name}=="))


def install(target: Path, requirements: Sequence[str], for_images: bool = True) -> None:
    """Unpack exactly these packages, without their dependencies."""
    options = _FOR_IMAGES if for_images else ()
    run(*_UV, "install", "--python", sys.executable, "--no-deps", "--target", target, *options, *requirements)


def wheelhouse(checkout: Path = REPOSITORY) -> Path:
    """Every wheel that the checkout's Dockerfile installs, but for TensorRT's bindings."""
    project, constraints = tomllib.loads((checkout / "pyproject.toml").read_text()), checkout / _CONSTRAINTS.name
    requirements = [
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
        *project["project"]["optional-dependencies"]["builder"],
    ]

    def download(directory: Path) -> None:
        # uv resolves for another Python, which pip cannot. pip keeps wheels, which uv cannot.
        pins = run(*_UV, "compile", "-", "--constraint", constraints, *_FOR_IMAGES, input="\n".join(requirements))
        platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, _GLIBC_MINOR + 1))]
        run(
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
            *(f"--python-version={IMAGE_PYTHON}", *(f"--platform={name}_x86_64" for name in platforms)),
            *("--dest", directory, *(line for line in pins.splitlines() if line[:1].isalnum())),
        )

    return cached("wheelhouse", digest(constraints, *requirements), download)


def bindings_module(version: str) -> str:
    """The source of `tensorrt_bindings`."""
    return f'from simulation.inside.bindings import *\n\n__version__ = "{version}"\n'


def write_bindings_wheel(directory: Path, version: str, library_path: str) -> None:
    """Like NVIDIA's, the wheel is thin, and works only over the libraries of its image."""
    name = f"tensorrt_cu13_bindings-{version}"
    metadata = f"Metadata-Version: 2.1\nName: tensorrt-cu13-bindings\nVersion: {version}\n"
    files = {
        "tensorrt_bindings/__init__.py": bindings_module(version),
        "simulation.pth": f"{library_path}\n",
        f"{name}.dist-info/METADATA": metadata,
        f"{name}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{name}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in [*files, record])
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(directory / f"{name}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
