"""Which nodes a pod could be scheduled on, and which GPUs it could get there."""

import pytest

from enginefleet.api.spec.pod import PodSettings
from enginefleet.controller.decide.placement.scheduling import gpus_behind, why_not_schedulable
from enginefleet.controller.views import Node
from tests.unit.controller.world import gpu


def requirement(key, operator, *values):
    return {"key": key, "operator": operator, "values": list(values)}


def term(*requirements):
    return {"matchExpressions": list(requirements)}


@pytest.mark.parametrize(
    ("terms", "fits"),
    [
        ([term(requirement("zone", "In", "a", "b"))], True),
        ([term(requirement("zone", "NotIn", "a"))], False),
        ([term(requirement("absent", "NotIn", "a"))], True),
        ([term(requirement("zone", "Exists"), requirement("absent", "DoesNotExist"))], True),
        ([term(requirement("zone", "Exists"), requirement("absent", "Exists"))], False),
        ([term(requirement("absent", "Exists")), term(requirement("zone", "Exists"))], True),
        ([term(requirement("cores", "Gt", "7"), requirement("cores", "Lt", "10"))], True),
        ([term(requirement("cores", "Gt", "8"))], False),
        ([term(requirement("zone", "Lt", "8"))], False),
        ([{"matchFields": [requirement("metadata.name", "In", "n")]}], True),
        ([{}], False),
    ],
)
def test_required_affinity(terms, fits):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pod = PodSettings.model_validate({"affinity": {"nodeAffinity": required}})
    assert (why_not_schedulable(pod, Node("n", "u", {"zone": "a", "cores": "8"})) is None) == fits


@pytest.mark.parametrize(("zone", "why"), [("a", None), ("b", "nodeSelector asks for zone=b")])
def test_node_selector(zone, why):
    assert why_not_schedulable(PodSettings(node_selector={"zone": zone}), Node("n", "u", {"zone": "a"})) == why


@pytest.mark.parametrize(
    ("key", "effect", "toleration", "fits"),
    [
        ("team", "NoSchedule", None, False),
        ("team", "PreferNoSchedule", None, True),
        ("nvidia.com/gpu", "NoSchedule", None, True),
        ("node.kubernetes.io/unschedulable", "NoSchedule", None, True),
        ("team", "NoSchedule", {"key": "team", "value": "x"}, True),
        ("team", "NoSchedule", {"key": "team", "value": "y"}, False),
        ("team", "NoExecute", {"key": "team", "operator": "Exists", "effect": "NoSchedule"}, False),
        ("team", "NoExecute", {"operator": "Exists"}, True),
    ],
)
def test_taints(key, effect, toleration, fits):
    node = Node("n", "u", taints=({"key": key, "value": "x", "effect": effect},))
    pod = PodSettings(tolerations=[toleration] if toleration else None)
    assert (why_not_schedulable(pod, node) is None) == fits


@pytest.mark.parametrize(
    ("resource", "offered", "profiles"),
    [
        pytest.param("gpu", "gpu", [None, "1g.5gb", "1g.5gb+me"], id="single"),
        pytest.param("gpu", "gpu mig-1g.5gb", [None], id="mixed"),
        pytest.param("gpu", "gpu.shared", [], id="renamed"),
        ("mig-1g.5gb", "mig-1g.5gb", ["1g.5gb"]),
        ("mig-1g.5gb.shared", "mig-1g.5gb.shared", ["1g.5gb"]),
        ("mig-1g.5gb.me", "mig-1g.5gb.me", ["1g.5gb+me"]),
        ("mig-2g.10gb", "mig-1g.5gb", []),
    ],
)
def test_gpus_behind_a_resource(resource, offered, profiles):
    gpus = [gpu("A100", 80, mig_profile=profile) for profile in (None, "1g.5gb", "1g.5gb+me")]
    node = Node("n", "u", allocatable={f"nvidia.com/{name}": 1 for name in offered.split()})
    assert [found.mig_profile for found in gpus_behind(f"nvidia.com/{resource}", gpus, node)] == profiles
