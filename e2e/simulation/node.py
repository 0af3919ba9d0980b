"""What a cluster needs for simulated GPUs: each node's driver and runtime, a device plugin and a DRA driver."""

import json
import shutil
from pathlib import Path

from e2e.simulation import bases, libraries
from e2e.simulation.gpus import CONTAINER_PATH, Fixture

GPU_LABEL = "nvidia.com/gpu.present"
DIRECTORY = "/var/lib/gpu-simulation"
FIXTURE = f"{DIRECTORY}/fixture/gpus.json"
# Alpha in Kubernetes 1.34. Without it, a device goes to one claim at a time.
FEATURE_GATES = {"DRAConsumableCapacity": True}
DEVICE_CLASS = Path(__file__).with_name("device_class.yaml")

# What a container with a GPU gets, and from where on the node.
_MOUNTS = {
    "/usr/lib/x86_64-linux-gnu/libcuda.so.1": f"{DIRECTORY}/libcuda.so.1",
    "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1": f"{DIRECTORY}/libnvidia-ml.so.1",
    str(Path(CONTAINER_PATH).parent): str(Path(FIXTURE).parent),
}


def containerd_runtime(*, systemd_cgroup: bool, base_spec: str = "") -> str:
    """The settings must be those of the node's own runtime, whose cgroup driver is the kubelet's."""
    return f"""
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{base_spec}"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]
BinaryName = "{DIRECTORY}/nvidia-container-runtime"
SystemdCgroup = {json.dumps(systemd_cgroup)}
"""


def install(directory: Path, fixture: Fixture) -> None:
    """Fill the directory that the node will see as DIRECTORY."""
    shutil.copytree(libraries.driver(libraries.for_images), directory)
    shutil.copy(libraries.SOURCES / "nvidia-container-runtime", directory)
    (directory / "mounts.json").write_text(json.dumps(_MOUNTS))
    path = directory / Path(FIXTURE).relative_to(DIRECTORY)
    path.parent.mkdir()
    fixture.write(path)


def manifests() -> str:
    template = Path(__file__).with_name("cluster.yaml").read_text()
    return template.format(image=bases.plugins_image(), directory=DIRECTORY, fixture=FIXTURE, label=GPU_LABEL)
