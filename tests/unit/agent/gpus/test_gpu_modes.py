"""Exclusive mode, MPS, unified memory and forward compatibility, from the simulated driver to the choice of a GPU."""

import os
from dataclasses import replace

import psutil
import pynvml
import pytest

from e2e.simulation import gpus, libraries
from enginefleet.agent.allocation.choice import GpuAllocations, choose_gpu
from enginefleet.agent.gpus import inventory, probe
from tests.unit.agent.builders import order
from tests.unit.agent.gpus.test_inventory import node, verdicts  # noqa: F401


def choose(found, serving=(), free_bytes=None):
    free_bytes = found.free_bytes if free_bytes is None else free_bytes
    return choose_gpu(replace(order(), gpus=found.gpus), GpuAllocations(serving=serving), free_bytes, (), (), False)


def test_a_build_does_not_try_to_share_an_exclusive_gpu(node):  # noqa: F811
    card = gpus.l4().but(compute_mode="exclusive")
    found = node(card, gpus.t4().but(compute_mode="prohibited")).inventory(0)

    assert verdicts(found) == [("l4-sm89", None), ("t4-sm75", "GPUBusy")]
    found = replace(found, gpus=found.usable("l4-sm89"))
    assert choose(found).gpu_uuids == (card.uuid,)
    assert choose(found, serving={card.uuid}).reason == "GPUBusy"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give the server another user")
def test_the_check_does_not_queue_behind_another_users_mps_server(node, tmp_path, monkeypatch):  # noqa: F811
    card = gpus.l4().but(compute_mode="mps")
    discovery = node(card)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(inventory, "_PROBE_TIMEOUT_SECONDS", 20)
    assert choose(discovery.inventory(0), serving={card.uuid}).reason == "GPUBusy"

    (tmp_path / "control").touch()
    os.chown(tmp_path / "control", 65532, 65532)
    discovery.recheck([card.uuid])
    found = discovery.inventory(0)
    assert verdicts(found) == [("l4-sm89", None)]
    assert choose(found, serving={card.uuid}).gpu_uuids == (card.uuid,)


def test_a_gpu_with_unified_memory_reports_the_nodes_memory(node):  # noqa: F811
    card = gpus.gb10()
    found = node(card).inventory(0)

    (gpu,) = found.gpus
    assert gpu.problem is None
    assert gpu.memory_mib == psutil.virtual_memory().total >> 20
    assert 0 < found.free_bytes[card.uuid] < psutil.virtual_memory().total
    found = replace(found, gpus=[gpu.replace(memory_mib=128 << 10)])
    for serving in ({card.uuid}, ()):
        assert 8 << 10 < choose(found, serving, {card.uuid: 20 << 30}).workspace_mib < 20 << 10


@pytest.mark.parametrize(("mig_mode", "minor"), [(0, 3), (1, None)], ids=["whole", "MIG"])
def test_only_a_whole_gpu_has_a_minor_number(monkeypatch, mig_mode, minor):
    answers = {"CudaComputeCapability": (8, 0), "MigMode": (mig_mode, mig_mode), "MinorNumber": 3, "UUID": "GPU-a"}
    answers |= {"MaxMigDeviceCount": 1, "MigDeviceHandleByIndex": "instance", "MemoryInfo": pynvml.c_nvmlMemory_v2_t()}
    for name, answer in (answers | {"VirtualizationMode": 0, "ComputeMode": 0, "Name": "NVIDIA A100"}).items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda *_, answer=answer: answer)
    assert [device["minor"] for device in probe._devices("card")] == [minor]


def test_an_unknown_amount_of_free_memory_caps_no_workspace():
    unread = inventory.Inventory(gpus=[order().gpus[0].replace(memory_mib=0)])
    assert choose(unread, serving={"a"}).workspace_mib is None


def test_the_images_own_cuda_lifts_an_old_driver_on_data_centre_gpus_only(node, tmp_path, monkeypatch):  # noqa: F811
    libraries.write_forward_compatibility(tmp_path / "compat")
    monkeypatch.setenv("_CUDA_COMPAT_PATH", str(tmp_path / "compat"))
    found = node(gpus.l4(), gpus.rtx_3090(), driver_version="570.172.08", cuda_driver_version=12080).inventory(0)
    assert verdicts(found) == [("l4-sm89", None), ("rtx-3090-sm86", "DriverTooOld")]
