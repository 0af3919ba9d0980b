"""What `enginefleet doctor` says of the ways in which a cluster can share GPUs."""

from dataclasses import replace

import pytest

from enginefleet.api.gpunode import GpuUse
from enginefleet.cli.doctor.checks import run_checks
from enginefleet.controller.settings import DraSettings, SharingSettings
from tests.unit.cli.doctor.test_checks import SOUND, node, reports, serving, troubles

STRATEGY, REPLICAS = "nvidia.com/gpu.sharing-strategy", "nvidia.com/gpu.replicas"
RENAMED = {"nodes": [node("a", "nvidia.com/gpu.shared"), node("b")]}
SLICING = serving(sharing=SharingSettings(mechanism="time-slicing"))
DRA = serving(sharing=SharingSettings(mechanism="dra"), dra=DraSettings(enabled=True))


def labelled(labels, offers="nvidia.com/gpu"):
    return {"nodes": [node("a", offers, labels), node("b")]}


def resource_slice(default="23028Mi", driver="gpu.nvidia.com", **fields):
    """What NVIDIA's driver publishes. Its `consumableShares: memory` makes the default the whole GPU."""
    policy = {
        "default": default,
        "validRange": {"min": "1Mi" if default != "0" else "0", "max": "23028Mi", "step": "1Mi"},
    }
    capacity = {"memory": {"value": "23028Mi", "requestPolicy": policy}}
    device = {"name": "gpu-0", "allowMultipleAllocations": True, "capacity": capacity} | fields
    pool = {"name": "a", "generation": 1, "resourceSliceCount": 1}
    return {"driver": driver, "nodeName": "a", "pool": pool, "devices": [device]}


def published(**fields):
    return {"resource_slices": [{"spec": resource_slice(**fields)}]}


def with_two_gpus(kubernetes):
    spec = resource_slice()
    return {"kubernetes": kubernetes, "resource_slices": [{"spec": spec | {"devices": spec["devices"] * 2}}]}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["ok no GPU is shared"]),
        ({"installation": None}, ["ok no GPU is shared"]),
        (labelled({STRATEGY: "none", REPLICAS: "1"}), ["ok no GPU is shared"]),
        (labelled({STRATEGY: "mps", REPLICAS: "4"}, "nvidia.com/gpu.shared"), ["ok no GPU is shared"]),
        (published(driver="nic.example.com"), ["ok no GPU is shared"]),
        (RENAMED, ["note presets/time-slicing.yaml"]),
        (RENAMED | {"installation": None}, ["note presets/time-slicing.yaml"]),
        (labelled({STRATEGY: "time-slicing"}), ["note serving.sharing.gpuResource to one of: nvidia.com/gpu."]),
        (labelled({REPLICAS: "4"}), ["note by time-slicing (node a)"]),
        ({"gpu_nodes": reports(a={"gpu_use": {"GPU-a": GpuUse(slices=4)}}, b={})}, ["note by time-slicing (node a)"]),
        (published(), ["note presets/dra-sharing.yaml"]),
        (RENAMED | SLICING, ["ok by time-slicing on 1 node"]),
        (SLICING, ["failed examples/sharing/"]),
        (labelled({STRATEGY: "time-slicing"}) | SLICING, ["failed nvidia.com/gpu.shared, which no time-sliced node"]),
        (published() | DRA, ["ok by dra on 1 node"]),
        (published(default="0") | DRA, ["ok by dra", "warning consumableShares to memory"]),
        (with_two_gpus("v1.34.3") | DRA, ["ok by dra", "warning Upgrade to Kubernetes 1.35"]),
        (with_two_gpus("v1.35.0") | DRA, ["ok by dra"]),
        (published(allowMultipleAllocations=False) | DRA, ["failed DRAConsumableCapacity"]),
        (published(capacity={"memory": {"value": "1Gi"}}) | DRA, ["failed DRAConsumableCapacity"]),
        (RENAMED | DRA, ["failed which no node is set up for", "note by time-slicing"]),
    ],
)
def test_findings(changes, expected):
    findings = [finding for finding in run_checks(replace(SOUND, **changes)) if finding.check == "sharing"]
    for finding, (level, words) in zip(findings, (line.split(" ", 1) for line in expected), strict=True):
        assert finding.level == level
        assert words in f"{finding.message} {finding.remedy}"


def test_a_cluster_may_have_only_time_sliced_gpus():
    assert troubles(SLICING | {"nodes": [node(name, "nvidia.com/gpu.shared") for name in "ab"]}) == []
