"""A node's GPUs as NVIDIA's DRA driver lists them in ResourceSlices. Cards in MIG mode are left out."""

from typing import Any

from .gpus import Fixture, Gpu

DRIVER = "gpu.nvidia.com"

Json = dict[str, Any]


def by_device_name(fixture: Fixture) -> dict[str, Gpu]:
    """A lost card stays: by default, the real driver does not watch their health."""
    cards = zip(fixture.minors(), fixture.gpus, strict=True) if fixture.dra else ()
    return {f"gpu-{minor}": gpu for minor, gpu in cards if gpu.mig_mode != "enabled"}


def dra_devices(fixture: Fixture) -> list[list[Json]]:
    """Those of each slice, in the form that the API server gives back, so that the two can be compared."""
    devices = [_device(name, gpu, fixture) for name, gpu in by_device_name(fixture).items()]
    return [[device] for device in devices] if fixture.slice_per_gpu or not devices else [devices]


def _device(name: str, gpu: Gpu, fixture: Fixture) -> Json:
    cuda = fixture.cuda_driver_version
    attributes = {
        "type": {"string": "gpu"},
        "uuid": {"string": gpu.uuid},
        "productName": {"string": gpu.name},
        "cudaComputeCapability": _version(*divmod(gpu.sm, 10)),
        "driverVersion": _version(*map(int, fixture.driver_version.split("."))),
        "cudaDriverVersion": _version(cuda // 1000, cuda % 1000 // 10),
    }
    device: Json = {"name": name, "attributes": attributes}
    if fixture.dra != "exclusive":
        device["allowMultipleAllocations"] = True
    if not gpu.unified_memory:
        device["capacity"] = {"memory": _memory(gpu, fixture)}
    return device


def _memory(gpu: Gpu, fixture: Fixture) -> Json:
    """All of the card's, whatever is in use outside the cluster."""
    total = f"{gpu.memory_mib}Mi" if gpu.memory_mib % 1024 else f"{gpu.memory_mib // 1024}Gi"
    if fixture.dra == "exclusive":
        return {"value": total}
    default, least = (total, "1Mi") if fixture.dra == "memory" else ("0", "0")
    allowed = {"min": least, "max": total, "step": "1Mi"}
    return {"value": total, "requestPolicy": {"default": default, "validRange": allowed}}


def _version(major: int, minor: int, patch: int = 0) -> Json:
    return {"version": f"{major}.{minor}.{patch}"}
