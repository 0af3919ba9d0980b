"""Compiles the stand-ins for NVIDIA's shared libraries."""

from pathlib import Path

from e2e.cluster import toolchain
from e2e.cluster.shell import cached, digest, run

SOURCES = Path(__file__).with_name("driver")


def driver() -> Path:
    """A directory with libcuda.so.1 and libnvidia-ml.so.1."""

    def fill(directory: Path) -> None:
        compile_library("cuda.c", directory / "libcuda.so.1")
        compile_library("nvml.c", directory / "libnvidia-ml.so.1")

    return cached("driver", digest(SOURCES), fill)


def write_forward_compatibility(directory: Path) -> None:
    """As in NVIDIA's images, where `_CUDA_COMPAT_PATH` names this directory: CUDA 13.1 over r570 to r590."""
    compile_library("cuda.c", directory / "lib.real/libcuda.so.1", "-DCOMPAT_BRANCH=590", "-DCOMPAT_CUDA=13010")


def write_libnvinfer(directory: Path, version: str) -> None:
    parts = dict(zip(("MAJOR", "MINOR", "PATCH", "BUILD"), version.split("."), strict=True))
    library = directory / f"libnvinfer.so.{parts['MAJOR']}"
    compile_library("nvinfer.c", library, *(f"-D{name}={value}" for name, value in parts.items()))
    (directory / "libnvinfer.so").symlink_to(library.name)


def compile_library(source: str, target: Path, *flags: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    options = ("-std=c11", "-Wall", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{target.name}", *flags)
    run(toolchain.binary("gcc"), *options, "-o", target, SOURCES / source)
