"""`explain`, `logs`, `plan` and `status` for someone who may view one namespace, under the chart's real RBAC."""

import json
from functools import partial

import pytest

from enginefleet.api.names import GPU_PRICE_LABEL, MODEL_LABEL, ROLE_LABEL
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import GPU_NODE, INFERENCE_MODEL, NODE, POD, SERVICE, Kind
from tests.api.tenants import NAMESPACE, put, run, tenant
from tests.chart import helm
from tests.unit.controller.world import A100, L4, PERMANENT, TOO_OLD, World


@pytest.fixture(scope="module")
def viewer(kubeconfig):
    path, kube = tenant(kubeconfig, "viewers", "view"), Kube(kubeconfig=str(kubeconfig))
    world = World({"a": [A100], "l": [L4], "m": [TOO_OLD]})
    world.report("a", speed={"requestsPerSecond": 100, "basis": "Steady"})
    world.fail("l", PERMANENT)
    status = world.status.replace(operator_namespace="relay", observed_generation=1).to_json()
    metadata = {"namespace": "viewers", "name": "m"}
    put(kube, INFERENCE_MODEL.manifest(metadata, spec=world.model.spec.without_defaults(), status=status))
    put(kube, NAMESPACE.manifest({"name": "neighbours"}))
    for namespace, node in (("viewers", "a"), ("neighbours", "their-node")):
        pod = POD.manifest(
            {"namespace": namespace, "name": "m", "labels": {MODEL_LABEL: "m", ROLE_LABEL: "server"}},
            spec={"nodeName": node, "containers": [{"name": "triton", "image": "any"}]},
        )
        put(kube, pod)
    return path


@pytest.fixture
def cli(viewer):
    return lambda *arguments: run(viewer, *arguments, "--namespace=viewers")


def test_explain_gives_each_class_and_only_the_nodes_of_the_models_own_pods(cli):
    print(told := cli("explain", "m").stdout)
    assert "GPU class l4-sm89 has failed" in told
    assert "Full log: enginefleet logs m -n viewers --gpu-class l4-sm89" in told
    assert "Node a: a Triton pod is starting" in told
    assert "forbidden" not in told
    account = json.loads(cli("explain", "m", "-o", "json").stdout)
    problems = {
        entry["name"]: [p["reason"] for p in entry["problems"] if p["remedy"]] for entry in account["gpuClasses"]
    }
    assert problems == {"a100-sm80": [], "l4-sm89": ["AccuracyLoss"], "m60-sm52": ["UnsupportedSM"]}
    assert [node["name"] for node in account["nodes"]] == ["a"]
    assert account["allNodes"] is False
    assert account["problems"] == []


def test_explain_of_one_node_does_not_even_say_whether_it_exists(cli):
    assert "AccuracyLoss" in cli("explain", "m", "--node=l").stdout
    theirs, none = (
        cli("explain", "m", f"--node={node}").stdout.replace(node, "") for node in ("their-node", "no-node")
    )
    assert theirs == none
    assert "has no pod of this model" in none


def test_status_as_json(cli):
    (model,) = json.loads(cli("status", "--output=json").stdout)["models"]
    assert model["name"] == "m"
    assert [entry["state"] for entry in model["gpuClasses"]] == ["Ready", "Failed", "Skipped"]
    assert "history" not in model


def test_plan_assumes_unlimited_gpus_unless_one_may_read_nodes(kubeconfig, cli):
    arguments = ("plan", "m", "--rate=500", "--latency-ms=1000", "--output=json")
    assumed = json.loads(cli(*arguments).stdout)
    assert (assumed["limitedToCluster"], assumed["requestsPerSecond"]) == (False, pytest.approx(500))

    kube, agent = Kube(kubeconfig=str(kubeconfig)), World({"spot": [A100]}).agent("spot")
    status = {"allocatable": {"nvidia.com/gpu": "1"}, "conditions": [{"type": "Ready", "status": "True"}]}
    put(kube, NODE.manifest({"name": "spot", "labels": {GPU_PRICE_LABEL: "0.25"}}, status=status))
    kube.merge(NODE, "", "spot", {"spec": {"taints": None}})  # no controller is here to see that it is ready
    put(kube, GPU_NODE.manifest({"name": "spot"}, status={"runtimes": {"default": agent.to_json()}}))
    try:
        result = run(kubeconfig, *arguments, "--namespace=viewers")
    finally:
        for kind in (GPU_NODE, NODE):
            kube.delete(kind, "", "spot", kube.get(kind, "", "spot")["metadata"]["uid"])
    limited = json.loads(result.stdout)
    assert (result.exit_code, limited["problem"]["reason"]) == (1, "NoGpuForLoad")
    assert (limited["pods"], limited["costPerHour"], limited["priced"]) == (1, 0.25, True)


def test_logs_may_reach_the_relay_and_nothing_else_in_its_namespace(kubeconfig, viewer, cli):
    assert "tenantLogs.groups says who may" in cli("logs", "m").stderr
    kube = Kube(kubeconfig=str(kubeconfig))
    put(kube, NAMESPACE.manifest({"name": "relay"}))
    for manifest in helm.render("--show-only=templates/tenant-logs.yaml", "--namespace=relay"):
        put(kube, manifest)
    endpoints = Kind("v1", "Endpoints", "endpoints")
    kube.create(endpoints, endpoints.manifest({"namespace": "relay", "name": "enginefleet-logs"}))
    # An endpoint cannot be on loopback, so this is as far as it goes here. A scenario goes the whole way.
    assert "the operator, which passes logs on to tenants, does not answer" in cli("logs", "m").stderr
    read = partial(Kube(kubeconfig=str(viewer)).read, headers={})
    for path in (SERVICE.path("relay", "https:enginefleet-logs:8080"), POD.path("relay", "https:agent:8443")):
        with pytest.raises(ApiError, match="forbidden"):
            read(f"{path}/proxy/")


def test_doctor_says_who_can_run_it(cli):
    result = cli("doctor")
    assert result.exit_code == 1
    assert result.stdout == ""
    assert "ask its administrator to run it. nodes is forbidden" in result.stderr
