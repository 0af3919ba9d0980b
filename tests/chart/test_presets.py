"""Each preset lets the agent see its platform's GPUs without requesting one."""

import pytest

from tests.chart.helm import CHART, PLATFORM_PRESETS, ROOT, agent_pod, container, find, operator_pod, render

VISIBLE = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
# The runtime class, the variables that reach the driver, and whether GPUs are reserved.
EXPECTED = {
    "gpu-operator": ("nvidia", VISIBLE, True),
    "gpu-operator-nri": (None, {}, True),
    "eks-al2023": (None, VISIBLE, True),
    "eks-bottlerocket": (None, VISIBLE, False),
    "gke": (None, {}, False),
    "openshift": ("nvidia", VISIBLE, True),
}


def rendered(preset):
    return render(f"--values={CHART}/presets/{preset}.yaml")


@pytest.mark.parametrize("preset", [path.stem for path in PLATFORM_PRESETS])
def test_agent_sees_gpus_without_taking_one(preset):
    pod = agent_pod(rendered(preset))
    agent = container(pod)
    variables = {entry["name"]: entry["value"] for entry in agent["env"] if entry["name"].startswith(("NVIDIA", "LD"))}
    reserves = any(argument.startswith("--pod-resources-socket") for argument in agent["args"])
    runtime_class, expected_variables, expected_reserves = EXPECTED[preset]
    assert pod["spec"].get("runtimeClassName") == runtime_class
    assert variables == expected_variables
    assert reserves == expected_reserves
    assert agent["securityContext"]["privileged"]
    assert "nvidia.com" not in str(agent["resources"])
    assert f"`{preset}.yaml`" in (ROOT / "docs/install.md").read_text()


def test_gpu_operator_is_the_default():
    assert rendered("gpu-operator") == render()


def test_nri_annotation_names_the_container():
    pod = agent_pod(rendered("gpu-operator-nri"))
    key = f"nvidia.cdi.k8s.io/container.{container(pod)['name']}"
    assert pod["metadata"]["annotations"] == {key: "management.nvidia.com/gpu=all"}


def test_gke_selects_by_googles_label_alone():
    spec = agent_pod(rendered("gke"))["spec"]
    (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    needed = [requirement for requirement in term["matchExpressions"] if requirement["operator"] != "NotIn"]
    assert needed == [{"key": "cloud.google.com/gke-accelerator", "operator": "Exists"}]
    assert not spec["nodeSelector"]


def test_gke_mounts_the_hosts_driver():
    pod = agent_pod(rendered("gke"))
    on_host = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["spec"]["volumes"]}
    mounted = {mount["mountPath"]: on_host[mount["name"]] for mount in container(pod)["volumeMounts"]}
    assert mounted["/usr/local/nvidia"] == "/home/kubernetes/bin/nvidia"


def test_openshift_chooses_the_operators_user_and_lets_the_agent_label_its_cache():
    manifests = rendered("openshift")
    assert operator_pod(manifests)["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
    assert operator_pod(render())["spec"]["securityContext"]["runAsUser"] == 65532
    use = find(manifests, "ClusterRole", "enginefleet-agent")["rules"][-1]
    assert use["verbs"] == ["use"]
    assert use["resourceNames"] == ["privileged"]
    (labeller,) = agent_pod(manifests)["spec"]["initContainers"]
    assert labeller["args"] == [labeller["volumeMounts"][0]["mountPath"], "system_u:object_r:container_file_t:s0"]
