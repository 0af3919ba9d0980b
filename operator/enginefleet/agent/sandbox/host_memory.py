"""How much of the node's memory a build may take, and how much it has taken."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from enginefleet.api.revision import Revision

_TIMES_THE_FILES = 8
# The reference's three rows, with three tensors of 16 heads' scores in FP32.
_ATTENTION_BYTES_PER_PAIR = 3 * 3 * 16 * 4
_HELD = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB", re.MULTILINE)


def memory_limit(base_bytes: int, revision: Revision, source_bytes: int) -> int:
    """docs/project/benchmarks.md has the measurements. TensorRT-LLM loads PyTorch beside TensorRT, once for each GPU."""
    libraries = 2 * revision.gpus_per_pod if revision.runtime.tensorrt_llm_version else 1
    return libraries * base_bytes + _TIMES_THE_FILES * source_bytes


def reference_bytes(revision: Revision, instance_bytes: int, gpu_bytes: int) -> int:
    """What a verification may take on top: ONNX Runtime holds in FP32 what the engine holds at its largest shapes.

    It also holds attention scores, which the engine never writes out. Both figures are the tenant's word, so the
    GPU's size bounds them.
    """
    written = [revision.engine.profiles, *(own.profiles or [] for own in (revision.models or {}).values())]
    shapes = (shapes.max for profiles in written for profile in profiles for shapes in profile.values())
    tokens = max((shape[1] for shape in shapes if len(shape) == 2), default=0)
    return min(2 * max(instance_bytes, 0) + _ATTENTION_BYTES_PER_PAIR * tokens**2, 2 * gpu_bytes)


def used_bytes(processes: Iterable[psutil.Process]) -> int:
    """Mapped files do not count: the kernel can drop them, and each MPI rank maps the same libraries and weights."""
    total = 0
    for process in processes:
        with suppress(OSError):
            total += sum(map(int, _HELD.findall(Path(f"/proc/{process.pid}/status").read_bytes()))) << 10
    return total
