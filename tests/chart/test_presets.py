import pytest

from tests.chart.helm import CHART, PRESETS, ROOT, agent_pod, container, render

VISIBLE = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
# The runtime class, the variables that reach the driver, and whether GPUs are reserved.
EXPECTED = {
    "gpu-operator": ("nvidia", VISIBLE, True),
    "gpu-operator-nri": (None, {}, True),
    "eks-al2023": (None, VISIBLE, True),
    "eks-bottlerocket": (None, VISIBLE, False),
    "gke": (None, {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}, False),
}


def rendered(preset):
    return render(f"--values={CHART}/presets/{preset}.yaml")


@pytest.mark.parametrize("preset", [path.stem for path in PRESETS])
def test_agent_sees_gpus_without_taking_one(preset):
    pod = agent_pod(rendered(preset))
    agent = container(pod)
    variables = {entry["name"]: entry["value"] for entry in agent["env"] if entry["name"].startswith(("NVIDIA", "LD"))}
    reserves = any(argument.startswith("--pod-resources-socket") for argument in agent["args"])
    assert (pod["spec"].get("runtimeClassName"), variables, reserves) == EXPECTED[preset]
    assert agent["securityContext"]["privileged"]
    assert "nvidia.com" not in str(agent["resources"])
    assert f"`{preset}.yaml`" in (ROOT / "docs/platforms.md").read_text()


def test_gpu_operator_is_the_default():
    assert rendered("gpu-operator") == render()


def test_nri_annotation_names_the_container():
    pod = agent_pod(rendered("gpu-operator-nri"))
    key = f"nvidia.cdi.k8s.io/container.{container(pod)['name']}"
    assert pod["metadata"]["annotations"] == {key: "management.nvidia.com/gpu=all"}


def test_gke_selects_by_googles_label_alone():
    spec = agent_pod(rendered("gke"))["spec"]
    (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert term["matchExpressions"] == [{"key": "cloud.google.com/gke-accelerator", "operator": "Exists"}]
    assert not spec["nodeSelector"]


def test_gke_mounts_the_hosts_driver():
    pod = agent_pod(rendered("gke"))
    on_host = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["spec"]["volumes"]}
    mounted = {mount["mountPath"]: on_host[mount["name"]] for mount in container(pod)["volumeMounts"]}
    assert mounted["/usr/local/nvidia"] == "/home/kubernetes/bin/nvidia"
