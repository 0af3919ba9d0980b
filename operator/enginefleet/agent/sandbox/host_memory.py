"""Computes a build's host memory limit, and measures how much it uses."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from enginefleet.api.revision import Revision

_SOURCE_SIZE_FACTOR = 8
_CALIBRATION_FACTOR = 4
# The reference runs three rows, each with three FP32 tensors of scores for 16 heads.
_ATTENTION_BYTES_PER_PAIR = 3 * 3 * 16 * 4
_USED = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB", re.MULTILINE)


def memory_limit(base_bytes: int, revision: Revision, source_bytes: int) -> int:
    """Returns a subprocess's memory limit. docs/project/benchmarks.md has the measurements.

    TensorRT-LLM loads PyTorch beside TensorRT, once for each GPU.
    """
    libraries = 2 * revision.gpus_per_pod if revision.runtime.tensorrt_llm_version else 1
    return libraries * base_bytes + _SOURCE_SIZE_FACTOR * source_bytes


def reference_bytes(revision: Revision, instance_bytes: int, gpu_bytes: int) -> int:
    """Returns the extra memory that a verification may use for its ONNX Runtime reference.

    ONNX Runtime holds in FP32 what the engine holds at its largest shapes. It also holds attention scores, which the
    engine never writes out. The tenant controls both figures, so the GPU's size bounds them.
    """
    written = [revision.engine.profiles, *(own.profiles or [] for own in (revision.models or {}).values())]
    shapes = (shapes.max for profiles in written for profile in profiles for shapes in profile.values())
    tokens = max((shape[1] for shape in shapes if len(shape) == 2), default=0)
    return min(2 * max(instance_bytes, 0) + _ATTENTION_BYTES_PER_PAIR * tokens**2, 2 * gpu_bytes)


def calibration_bytes(source_bytes: int, samples_bytes: int) -> int:
    """Returns the extra memory of a calibration, which holds the float and a quantized graph, and all samples."""
    return _CALIBRATION_FACTOR * (source_bytes + samples_bytes)


def used_bytes(processes: Iterable[psutil.Process]) -> int:
    """Returns the anonymous, shared and swapped memory of these processes.

    Mapped files do not count: the kernel can drop them, and each MPI rank maps the same libraries and weights.
    """
    total = 0
    for process in processes:
        with suppress(OSError):
            total += sum(map(int, _USED.findall(Path(f"/proc/{process.pid}/status").read_bytes()))) << 10
    return total
