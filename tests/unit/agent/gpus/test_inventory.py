"""GPU discovery and its probes, over simulated NVML and CUDA libraries."""

import os

import pytest

from e2e.simulation import bases, gpus, host
from e2e.simulation.gpus import Fixture
from enginefleet.agent.gpus.compatibility import NvmlDevice, SoftwareStack, incompatibility
from enginefleet.agent.gpus.inventory import GpuDiscovery
from enginefleet.api.runtime import Runtime


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Installs the GPUs, and returns a GpuDiscovery. The image has a tritonserver and bindings for CUDA 13."""

    def install(*cards, declared=bases.TENSORRT_VERSION, **driver) -> GpuDiscovery:
        variables = host.environment(tmp_path, Fixture(cards, **driver))
        variables["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return GpuDiscovery(Runtime(triton_image="triton", tensorrt_version=declared))

    (tmp_path / "tritonserver").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    distribution = tmp_path / "tensorrt_cu13_bindings-1.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: tensorrt_cu13_bindings\n")
    (distribution / "top_level.txt").write_text("tensorrt_bindings\n")
    return install


def verdicts(inventory) -> list[tuple[str, str | None]]:
    return [(gpu.gpu_class, gpu.problem and gpu.problem.reason) for gpu in inventory.gpus]


def test_the_drivers_own_memory_is_not_usable(node):
    cards = [gpus.l4().but(memory_mib=10000, reserved_memory_mib=mib) for mib in (616, 100)]
    assert [gpu.usable_mib for gpu in node(*cards).inventory(0).gpus] == [9384, 9488]


def test_each_gpu_of_a_mixed_node_is_judged_alone(node):
    used, future = gpus.l4().but(used_memory_mib=1024), gpus.Gpu("NVIDIA X1", 130, 1024)
    cards = (used, gpus.a100_vgpu(), gpus.quadro_m4000(), future, gpus.a100_mig("1g.5gb"), gpus.a100_mig())

    inventory = node(*cards).inventory(0)

    assert inventory.tensorrt == bases.TENSORRT_VERSION
    assert inventory.driver == "595.58.03"
    assert inventory.problems == []
    assert verdicts(inventory) == [
        ("l4-sm89", None),
        ("grid-a100-20c-sm80", None),
        ("quadro-m4000-sm52", "UnsupportedSM"),
        ("x1-sm130", "UnsupportedSM"),
        ("a100-sxm4-40gb-mig-1g-5gb-sm80", None),
        ("a100-sxm4-40gb-sm80", "MIGNotConfigured"),
    ]
    l4, vgpu, old, new, instance, _ = inventory.gpus
    assert l4.uuid == used.uuid
    assert l4.memory_mib == 23034
    assert l4.memory_pools is True
    assert l4.limitation is None
    assert inventory.free_bytes[used.uuid] == (23034 - 1024) << 20
    assert vgpu.vgpu
    assert vgpu.memory_pools is False
    assert vgpu.limitation.reason == "MemoryPoolsUnsupported"
    assert "5.2, too old for TensorRT 10.16.1.11, which needs 7.5" in old.problem.message
    assert "13.0, too new" in new.problem.message
    assert instance.uuid == cards[4].mig_devices[0].uuid
    assert instance.mig_profile == "1g.5gb"
    assert inventory.usable("l4-sm89") == [l4]
    assert inventory.usable("quadro-m4000-sm52") == []


@pytest.mark.parametrize(("sm", "reason"), [(70, "UnsupportedSM"), (75, None), (130, None)])
def test_without_tensorrt_only_cuda_bounds_the_sm(sm, reason):
    problem = incompatibility(NvmlDevice("GPU-1", "A card", sm), SoftwareStack("595.58.03", 13020, None, 13))
    assert (problem and problem.reason) == reason


def test_a_driver_upgrade_and_a_lost_gpu_are_noticed(node):
    first, second = gpus.l4(), gpus.t4()
    discovery = node(first, second, driver_version="550.54.15", cuda_driver_version=12040)
    problem = discovery.inventory(0).gpus[0].problem
    assert str(problem) == "DriverTooOld: driver 550.54.15 supports CUDA 12.4, but this runtime needs CUDA 13"

    node(first, second)
    assert discovery.inventory(60).driver == "550.54.15"
    assert verdicts(discovery.inventory(0)) == [("l4-sm89", None), ("t4-sm75", None)]

    node(first.but(lost=True), second)
    discovery.recheck(first.uuid)
    inventory = discovery.inventory(60)
    assert verdicts(inventory) == [("t4-sm75", None)]
    assert [problem.reason for problem in inventory.problems] == ["GPULost"]


def test_no_gpu_and_another_tensorrt_than_the_chart_says(node):
    assert [problem.reason for problem in node().inventory(0).problems] == ["DriverNotVisible"]
    (problem,) = node(gpus.quadro_m4000(), declared="11.0.0.114").inventory(0).problems
    assert str(problem) == "RuntimeBroken: the builder image has TensorRT 10.16.1.11, but the chart says 11.0.0.114"


def test_no_driver_and_no_tensorrt(tmp_path, monkeypatch):
    # A library that cannot load, so that a real driver on this machine is not found either.
    (tmp_path / "libnvidia-ml.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    inventory = GpuDiscovery(Runtime(triton_image="triton", tensorrt_version="10.16.1.11")).inventory(0)
    assert inventory.gpus == []
    assert [problem.reason for problem in inventory.problems] == ["DriverNotVisible", "RuntimeBroken"]


@pytest.mark.parametrize(
    ("sm", "refused_by", "taken_by"),
    [
        (70, "10.5.0.18", "10.4.0.26"),
        (100, "10.7.0.23", "10.8.0.43"),
        (120, "10.7.0.23", "10.8.0.43"),
        (103, "10.11.0.33", "10.13.2.6"),
        (107, "11.1.0.106", "11.3.0.1"),
        (130, "11.4.0.106", "11.5.0.1"),
    ],
)
def test_where_support_for_an_sm_begins_or_ends(sm, refused_by, taken_by):
    device = NvmlDevice("GPU-1", "card", sm)
    assert incompatibility(device, SoftwareStack("595", 13020, refused_by, 13)).reason == "UnsupportedSM"
    assert incompatibility(device, SoftwareStack("595", 13020, taken_by, 13)) is None
