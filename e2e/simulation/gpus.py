"""The fixture that says which GPUs a node has and how they fail, and a catalogue of cards."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, Self
from uuid import uuid4

# Where containers that were given a GPU find the fixture. The variable overrides it; see driver/fixture.h.
CONTAINER_PATH = "/run/gpu-simulation/gpus.json"
PATH_VARIABLE = "NVIDIA_SIMULATION_FIXTURE"
# The driver whose libraries a container was given. They stop working when the fixture names another.
LIBRARIES_VARIABLE = "NVIDIA_SIMULATION_LIBRARIES"
# A container has a GPU through CDI if this directory holds its UUID; see driver/fixture.h.
DEVICE_NODES = "/dev/gpu-simulation"
# On the node: a file for each claim that the DRA driver has prepared.
CDI_DIRECTORY = "/var/run/cdi"
# On the node. <resource>/pipe/control stands for the server: its owner is its user, and it names its file in shm.
MPS_ROOT = "/run/nvidia/mps"


@dataclass(frozen=True)
class MigDevice:
    name: str
    memory_mib: int
    pass_milliseconds: float
    uuid: str = field(default_factory=lambda: f"MIG-{uuid4()}")


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    memory_mib: int
    uuid: str = field(default_factory=lambda: f"GPU-{uuid4()}")
    # What a pass of one row at default precision waits, on top of computing; see pass_time.py. Made up for each class.
    pass_milliseconds: float = 4
    # Held by something outside the cluster. What its own processes hold comes on top; see driver/ledger.h.
    reserved_memory_mib: int = 0  # the driver's own
    used_memory_mib: int = 0
    virtualization: Literal["none", "passthrough", "vgpu"] = "none"
    mig_mode: Literal["unsupported", "disabled", "enabled"] = "unsupported"
    mig_devices: tuple[MigDevice, ...] = ()
    memory_pools: bool = True
    # NVML then gives no figure for its memory.
    unified_memory: bool = False
    # With "mps" the GPU is exclusive and an MPS server holds it, so only that server's clients get a context.
    compute_mode: Literal["default", "exclusive", "mps", "prohibited"] = "default"
    lost: bool = False
    build_fault: Literal["illegal-access", "out-of-memory", "hang"] | None = None
    # Spent in steps that the progress monitor sees, before any fault.
    build_seconds: float = 0
    # CUDA's words for a fault of the next inference. That process then fails for good, whatever this says later.
    sticky_error: str | None = None
    # The relative L2 error added to every floating-point output.
    inference_error: float = 0
    # A CUDA graph answers with the result of its previous launch, as has been reported of Triton 25.10.
    stale_cuda_graphs: bool = False
    # A language model fails when more requests than this generate at once, whatever it was built for.
    largest_working_batch: int | None = None

    def but(self, **changes: object) -> Self:
        """The same card, UUID included, with some fields changed."""
        return replace(self, **changes)

    def devices(self) -> list["Gpu"]:
        """What CUDA can run on: the card itself, or in MIG mode its slices."""
        if self.mig_mode != "enabled":
            return [self]
        return [self.but(**asdict(device)) for device in self.mig_devices]


@dataclass(frozen=True)
class Fixture:
    gpus: tuple[Gpu, ...] = ()
    driver_version: str = "595.58.03"
    cuda_driver_version: int = 13020
    resource: str = "nvidia.com/gpu"
    # Above 1, the device plugin time-slices each GPU.
    replicas: int = 1
    # The DRA driver then offers the GPUs, and the device plugin none. "exclusive" gives a GPU to one claim. The others
    # are NVIDIA's consumable shares: a claim that names no memory counts as all of it, or with "unlimited" as none.
    dra: Literal["exclusive", "memory", "unlimited"] | None = None
    # As NVIDIA's driver publishes with DynamicMIG, and otherwise not. The scheduler of Kubernetes 1.34 grants a share
    # only if it would also fit on the first device of the same ResourceSlice, so only this lets it fill a second GPU.
    slice_per_gpu: bool = False

    def minors(self) -> list[int]:
        """Each card's N in /dev/nvidiaN. As on many real machines, it is not NVML's index."""
        return [(index + 1) % len(self.gpus) for index in range(len(self.gpus))]

    def devices(self) -> list[Gpu]:
        return [device for gpu in self.gpus for device in gpu.devices()]

    def offered(self) -> dict[str, Gpu]:
        """By the ID that the device plugin gives the kubelet. A resource named for a MIG profile has only that."""
        if self.dra:
            return {}
        profile = self.resource.partition("/mig-")[2]
        suffixes = [f"::{replica}" for replica in range(self.replicas)] if self.replicas > 1 else [""]
        return {d.uuid + suffix: d for d in self.devices() if d.name.endswith(profile) for suffix in suffixes}

    @classmethod
    def read(cls, path: Path | None = None) -> Self:
        fields = json.loads((path or fixture_path()).read_text())
        del fields["minors"]
        gpus = tuple(
            Gpu(**{**gpu, "mig_devices": tuple(MigDevice(**device) for device in gpu["mig_devices"])})
            for gpu in fields.pop("gpus")
        )
        return cls(gpus, **fields)

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self) | {"minors": self.minors()}, indent=2))
        draft.chmod(0o644)
        draft.replace(path)


def fixture_path() -> Path:
    return Path(os.environ.get(PATH_VARIABLE, CONTAINER_PATH))


def a100() -> Gpu:
    return Gpu("NVIDIA A100-SXM4-40GB", 80, 40960, pass_milliseconds=1, mig_mode="disabled")


def a100_mig(*profiles: str) -> Gpu:
    """An A100 split into slices such as "1g.5gb" and "3g.20gb"."""
    card = a100()

    def slice_of(profile: str) -> MigDevice:
        sevenths, gigabytes = map(int, profile.removesuffix("gb").split("g."))
        return MigDevice(f"{card.name} MIG {profile}", gigabytes * 1024 - 256, card.pass_milliseconds * 7 / sevenths)

    return card.but(mig_mode="enabled", mig_devices=tuple(map(slice_of, profiles)))


def a100_vgpu() -> Gpu:
    return Gpu("GRID A100-20C", 80, 20480, pass_milliseconds=2, virtualization="vgpu", memory_pools=False)


def gb10() -> Gpu:
    return Gpu("NVIDIA GB10", 121, 122548, unified_memory=True)


def l4() -> Gpu:
    return Gpu("NVIDIA L4", 89, 23034)


def quadro_m4000() -> Gpu:
    return Gpu("Quadro M4000", 52, 8192, memory_pools=False)


def rtx_3090() -> Gpu:
    return Gpu("NVIDIA GeForce RTX 3090", 86, 24576, pass_milliseconds=2)


def rtx_4090() -> Gpu:
    return Gpu("NVIDIA GeForce RTX 4090", 89, 24564, pass_milliseconds=1.5)


def rtx_5090() -> Gpu:
    return Gpu("NVIDIA GeForce RTX 5090", 120, 32607, pass_milliseconds=1)


def t4() -> Gpu:
    return Gpu("Tesla T4", 75, 15360, pass_milliseconds=8)


def v100() -> Gpu:
    return Gpu("Tesla V100-SXM2-16GB", 70, 16384)


def v100_vgpu() -> Gpu:
    return Gpu("GRID V100S-32Q", 70, 32768, virtualization="vgpu", memory_pools=False)
