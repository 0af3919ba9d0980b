"""The chart's values for sharing GPUs, their presets, and the examples of the cluster's side."""

import pytest
import yaml

from enginefleet.cli.installed_operator import operator_settings
from enginefleet.controller.settings import SharingSettings
from tests.chart.helm import CHART, PLATFORM_PRESETS, ROOT, RefusedError, agent_pod, container, find, render

SLICING, DRA = (f"--values={CHART}/presets/{name}.yaml" for name in ("time-slicing", "dra-sharing"))
SOCKET = "--pod-resources-socket=/pod-resources/kubelet.sock"


def serving(*flags):
    return operator_settings(find(render(*flags), "Deployment", "enginefleet-operator")).serving


def example(name):
    return yaml.safe_load((ROOT / f"examples/sharing/{name}.values.yaml").read_text())


def test_the_defaults_are_the_operators_even_after_an_upgrade_that_reuses_values():
    assert yaml.safe_load((CHART / "values.yaml").read_text())["serving"]["sharing"] == SharingSettings().to_json()
    assert serving().sharing == serving("--set=serving.sharing=null").sharing == SharingSettings()


@pytest.mark.parametrize("platform", PLATFORM_PRESETS, ids=lambda path: path.stem)
def test_each_mechanism_combines_with_each_platform(platform):
    flag = f"--values={platform}"
    assert serving(flag, SLICING).sharing.mechanism == "time-slicing"
    assert agent_pod(render(flag, SLICING)) == agent_pod(render(flag))
    assert serving(flag, DRA).sharing.mechanism == "dra"
    with_dra = agent_pod(render(flag, DRA))
    container(with_dra)["args"].remove("--dra")
    assert with_dra == agent_pod(render(flag))


@pytest.mark.parametrize("reserves", [True, False])
def test_with_dra_the_agent_asks_the_kubelet_unless_that_is_turned_off(reserves):
    pod = agent_pod(render("--set=serving.dra.enabled=true", f"--set=agent.reserveGpus={str(reserves).lower()}"))
    assert (SOCKET in container(pod)["args"]) == reserves
    assert ("pod-resources" in [volume["name"] for volume in pod["spec"]["volumes"]]) == reserves


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set=serving.sharing.mechanism=dra"], "dra needs serving.dra.enabled=true"),
        ([SLICING, "--set=serving.dra.enabled=true"], "time-slicing needs serving.dra.enabled=false"),
        (["--set=serving.sharing.mechanism=mps"], "time-slicing"),
        (["--set=serving.sharing.gpuResource=shared"], "gpuResource"),
    ],
)
def test_what_cannot_work_is_refused(flags, words):
    with pytest.raises(RefusedError, match=words):
        render(*flags)


def test_the_operator_may_ungate_and_delete_pods():
    rules = find(render(), "ClusterRole", "enginefleet-operator")["rules"]
    assert {"patch", "delete"} <= {verb for rule in rules if "pods" in rule["resources"] for verb in rule["verbs"]}


def test_both_examples_offer_the_resource_that_the_preset_asks_for():
    plugin, operator = example("device-plugin")["config"], example("gpu-operator")["devicePlugin"]["config"]
    config = yaml.safe_load(plugin["map"]["time-sliced"])
    assert config == yaml.safe_load(operator["data"]["time-sliced"])
    assert config["sharing"]["timeSlicing"]["renameByDefault"]
    (resource,) = config["sharing"]["timeSlicing"]["resources"]
    assert f"{resource['name']}.shared" == serving(SLICING).sharing.gpu_resource
