"""The commands, for a model that shares GPUs."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from enginefleet.api.model_status import History, Release
from enginefleet.api.problem import Problem
from enginefleet.api.shared_gpus import SharedGpuStatus
from enginefleet.api.spec.accelerators import GpuFilter
from enginefleet.api.spec.sharing import Sharing
from enginefleet.cli.explain.nodes import explain_node, wanted_releases
from enginefleet.cli.main import main
from enginefleet.cli.plan.gpus import PodKind, room_for
from enginefleet.cli.plan.sizing import plan_load
from enginefleet.cli.validation.server import dry_run
from enginefleet.cli.validation.server.settings import assumed_settings
from enginefleet.controller.decide.rollout.target import Target
from enginefleet.controller.settings import DraSettings, ServingSettings, SharingSettings
from enginefleet.diagnosis import Reason
from enginefleet.kube.kinds import INFERENCE_MODEL
from tests.unit.agent.builders import assignment
from tests.unit.cli.commands.test_plan import LOOSE_MS, measured
from tests.unit.cli.commands.test_status import lines
from tests.unit.controller.world import L4, SETTINGS, World

SHARED, OTHER = "nvidia.com/gpu.shared", "example.com/slice"
GPU = SharedGpuStatus(
    node="one", uuid="GPU-8f2c11d0-aaaa", gpu_class="l4-sm89", memory_mib=22516, reserved_mib=1400, load_percent=35
)


def sharing(model, **spec):
    return model.replace(spec=model.spec.replace(sharing=Sharing(), **spec))


def deployed(model, resource=SHARED, **fields):
    revision = assignment().revision.replace(gpus=GpuFilter(resource_name=resource))
    release = Release(revision=revision, drain_seconds=5, **fields)
    return model.replace(status=model.status.replace(history=History(deployed=release)))


def kube_with(*models):
    raw = [INFERENCE_MODEL.manifest({}) | model.to_json() for model in models]
    return Mock(get=Mock(return_value=raw[0]), list=Mock(return_value=raw), document=Mock(return_value={"groups": []}))


def test_status_has_a_row_for_each_shared_gpu(monkeypatch):
    model = World({"one": [L4]}).model
    assert not any("RESERVED" in line for line in lines(model))
    company = [(["m"], 0), (["m", "n"], 1), (list("abcdefg"), 3)]
    gpus = [GPU.replace(models=models, other_models=others) for models, others in company]
    model = model.replace(status=model.status.replace(shared_gpus=gpus))
    shown = lines(model)
    start = shown.index("NODE SHARED GPU GPU CLASS RESERVED/MEMORY LOAD MODELS")
    assert shown[start + 1 : start + 4] == [
        f"one GPU-8f2c11d0 l4-sm89 1400/22516 MiB 35% {models}"
        for models in ("m", "m, n and 1 other", "a, b, c, d, e, f, g and 3 others")
    ]
    monkeypatch.setattr("enginefleet.cli.cluster.Kube", lambda *_: kube_with(model))
    (found,) = json.loads(CliRunner().invoke(main, ["status", "m", "-n", "team", "-o", "json"]).stdout)["models"]
    assert found["sharedGpus"] == [gpu.to_json() for gpu in gpus]


@pytest.mark.parametrize(
    ("serving", "resource", "dra"),
    [
        (None, SHARED, False),
        (ServingSettings(), "nvidia.com/gpu", False),
        (ServingSettings(sharing=SharingSettings(mechanism="time-slicing", gpu_resource=OTHER)), OTHER, False),
        (
            ServingSettings(sharing=SharingSettings(mechanism="dra"), dra=DraSettings(enabled=True)),
            "nvidia.com/gpu",
            True,
        ),
    ],
    ids=["unknown", "none", "time-slicing", "dra"],
)
def test_explain_uses_the_charts_mechanism_before_any_node_is_assigned(serving, resource, dra):
    (release,) = wanted_releases(sharing(World({"one": [L4]}).model), [], serving)
    assert (release.gpu_resource, release.dra, release.sharing) == (resource, dra, Sharing())


def test_explain_does_not_tell_a_model_that_shares_to_free_a_gpu():
    world = World({"one": [L4]})
    world.report("one")
    (release,) = wanted_releases(sharing(world.model), world.gpu_nodes.values())
    found = explain_node(release, world.nodes["one"], world.gpu_nodes["one"], [])
    assert "memory and load" in found.summary


def test_plan_gives_each_pod_a_gpu_and_says_so():
    world = World({"one": [L4]})
    fleet = world.snapshot().fleet
    fleet.put_node("one", replace(world.nodes["one"], allocatable={SHARED: 16_000}), world.gpu_nodes["one"])
    assert room_for(wanted_releases(sharing(world.model), []), fleet) == {PodKind(L4.gpu_class): 1}
    assert plan_load(measured(), 100, LOOSE_MS, None).notes == []
    (note,) = plan_load(sharing(measured()), 100, LOOSE_MS, None).notes
    assert "a whole GPU" in note


def test_a_tenants_dry_run_takes_the_mechanism_from_the_namespaces_models():
    model = sharing(World({"one": [L4]}).model)

    def assumed(*neighbours):
        return assumed_settings(kube_with(model, *neighbours), model).serving.sharing

    assert assumed() == SharingSettings(mechanism="time-slicing")
    assert assumed(deployed(model, dra=True)).mechanism == "dra"
    whole, sliced = deployed(model, "nvidia.com/gpu"), deployed(model, OTHER, sharing=Sharing())
    assert assumed(whole, sliced).gpu_resource == OTHER
    own_choice = model.spec.accelerator_selector.replace(resource_name=OTHER)
    assert assumed(sharing(sliced, accelerator_selector=own_choice)).gpu_resource == SHARED


def test_the_dry_run_blames_sharing_where_it_is_not_set_up(monkeypatch):
    model = sharing(World({"one": [L4]}).model)
    refusal = Target(problem=Problem.of(Reason.SHARING_NOT_SET_UP, "the chart names no mechanism"))
    monkeypatch.setattr(dry_run, "installed_settings", lambda _: SETTINGS)
    monkeypatch.setattr(dry_run, "choose_target", lambda *_: refusal)
    kube = kube_with(model)
    kube.dry_run_patch.return_value = document = kube.get()
    (problem,) = dry_run.ServerCheck(kube, None, [], print).check(document)
    assert (problem.reason, problem.field) == ("SharingNotSetUp", "spec.sharing")
