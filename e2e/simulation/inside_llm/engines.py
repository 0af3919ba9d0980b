"""A simulated engine is a note of the GPU, the TensorRT and the rank that it was built for, beside the weights."""

import json
from pathlib import Path

from ..gpus import Gpu
from ..inside import machine


class LlmError(Exception):
    pass


def write_engine(path: Path, gpu: Gpu, size: int, rank: int = 0) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"sm": gpu.sm, "tensorrt": machine.tensorrt_version(), "rank": rank, "size": size}))


def load_engine(path: Path, gpu: Gpu, rank: int = 0) -> None:
    built = json.loads(path.read_text())
    if built["sm"] != gpu.sm:
        found = f"expecting compute {gpu.sm / 10} got compute {built['sm'] / 10}"
        raise LlmError(f"The engine plan file is generated on an incompatible device, {found}")
    if built["tensorrt"] != (version := machine.tensorrt_version()):
        raise LlmError(f"The plan is of another TensorRT, expecting library version {version} got {built['tensorrt']}")
    if built["rank"] != rank:
        raise LlmError(f"{path} holds the weights of rank {built['rank']}, not {rank}")
    occupy(built["size"], rank)


def occupy(size: int, ordinal: int) -> None:
    try:
        machine.allocate(size, ordinal)
    except machine.CudaError as error:
        raise LlmError(f"CUDA runtime error in ::cudaMallocAsync(ptr, n, stream): {error}") from None


def weight_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob("*.safetensors"))


def usable_gpus(count: int, dtype: str) -> list[Gpu]:
    gpus = machine.visible_gpus()[:count]
    if len(gpus) < count:
        raise LlmError(f"CUDA runtime error in cudaSetDevice({len(gpus)}): invalid device ordinal")
    if not all(gpu.memory_pools for gpu in gpus):
        raise LlmError("CUDA runtime error in cudaDeviceGetDefaultMemPool: operation not supported")
    for gpu in gpus:
        check_dtype(gpu, dtype)
    return gpus


def check_dtype(gpu: Gpu, dtype: str) -> None:
    if dtype == "bfloat16" and gpu.sm < 80:
        raise LlmError(f"Unsupported SM {gpu.sm} for bfloat16")


def check_split(config: dict, ranks: int) -> None:
    if (heads := config.get("num_attention_heads") or config["n_head"]) % ranks:
        raise LlmError(f"{heads} attention heads cannot be split over {ranks} ranks")


def tensor_names(directory: Path) -> list[str]:
    names = []
    for path in directory.glob("*.safetensors"):
        with path.open("rb") as file:
            names += json.loads(file.read(int.from_bytes(file.read(8), "little")))
    if not names:
        raise LlmError(f"no safetensors weights in {directory}")
    return names
