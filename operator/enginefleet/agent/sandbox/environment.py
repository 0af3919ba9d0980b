"""Chooses the environment variables and groups of a sandboxed subprocess: all that a GPU needs, and no secret."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from enginefleet.serving.command import NO_USAGE_REPORTS
from enginefleet.serving.nvidia import forward_compatibility

# Prefixes of what NVIDIA's images set, and of what an administrator may add, for the libraries that a pod runs too.
_INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "LANG", "LC_"),
    *("NVIDIA_", "CUDA_", "_CUDA_", "CUBLAS_", "CUDNN_", "TRITON_", "TRT_", "TRTLLM_", "TLLM_"),
    *("NCCL_", "UCX_", "UCC_", "OPAL_", "OMPI_", "TIKTOKEN_"),
)
# Open MPI skips loopback by default, so TensorRT-LLM could not reach the workers that it spawns.
_OVER_LOOPBACK = dict.fromkeys(
    ("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), "lo"
)
_DEVICES = Path("/dev")
_GPU_DEVICES = ("nvidia*", "nvhost*", "nvmap", "nvgpu/*/*", "dri/render*")
_OPEN_TO_ALL = stat.S_IROTH | stat.S_IWOTH


def subprocess_environment(gpu_uuids: Sequence[str], directory: Path) -> dict[str, str]:
    inherited = (name for name in os.environ if name.startswith(_INHERITED) and not name.endswith("_tcp_if_exclude"))
    environment = {name: os.environ[name] for name in inherited} | _OVER_LOOPBACK
    environment |= {"CUDA_VISIBLE_DEVICES": ",".join(gpu_uuids), "HOME": str(directory), "TMPDIR": str(directory)}
    environment |= NO_USAGE_REPORTS | {"ORT_DISABLE_TELEMETRY": "1"}
    newer = forward_compatibility(environment)
    return environment | (newer.environment if newer else {})


def gpu_groups() -> list[int]:
    """Returns the groups that own the GPU devices, such as `video` on some systems. Root's group is left out."""
    found = (path.lstat() for pattern in _GPU_DEVICES for path in _DEVICES.glob(pattern) if not path.is_dir())
    return sorted({device.st_gid for device in found if device.st_mode & _OPEN_TO_ALL != _OPEN_TO_ALL} - {0})
