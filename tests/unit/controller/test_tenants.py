"""What the operator keeps apart, and what it keeps out of its own memory."""

import re

import pytest

from enginefleet.api.names import ROLE_LABEL
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.views import Pod
from tests.unit.controller.world import SETTINGS, World, alike, serving

LABEL_VALUE = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


def test_the_same_bytes_in_two_namespaces_share_no_key():
    revision = World().plan.placements[0].release.revision
    assert revision.source_key("ours") != revision.source_key("theirs")
    assert revision.engine_key("ours", "l4-sm89") != revision.engine_key("theirs", "l4-sm89")


def test_a_models_pods_get_no_api_token():
    source = World(alike(1), pinned=False).object("Pod")
    triton = serving(alike(1), ["n000"]).deployment()["spec"]["template"]
    placeholder = World().placeholders()["spec"]["template"]
    assert [pod["spec"]["automountServiceAccountToken"] for pod in (source, triton, placeholder)] == [False] * 3


@pytest.mark.parametrize(("uri", "expected"), [("s3://b/m.onnx", ["fetch"]), ("gs://b/m.onnx", [])])
def test_only_a_fetch_from_s3_with_a_secret_gets_the_tenants_own_token(uri, expected):
    spec = World(pinned=False, storageUri=uri, secretName="access").object("Pod")["spec"]
    tokens = {volume["name"] for volume in spec["volumes"] if "serviceAccountToken" in str(volume)}
    containers = spec["initContainers"] + spec["containers"]
    assert [c["name"] for c in containers if tokens & {mount["name"] for mount in c["volumeMounts"]}] == expected


def test_only_the_fetching_container_mounts_the_secret():
    spec = World(pinned=False, secretName="access").object("Pod")["spec"]
    (volume,) = (volume["name"] for volume in spec["volumes"] if "secret" in volume)
    containers = spec["initContainers"] + spec["containers"]
    assert [c["name"] for c in containers if volume in [mount["name"] for mount in c["volumeMounts"]]] == ["fetch"]


@pytest.mark.parametrize("name", ["m" * 46, "m" * 47, "7.b-c", ".".join(["9" + "m" * 62] * 4)[:253]], ids=len)
def test_any_legal_name_gives_legal_names_and_labels(name):
    world = World(alike(1))
    world.model = world.model.replace(metadata=world.model.metadata.replace(name=name))
    world.step()
    plan = world.plan
    metadata = {desired.kind.name: desired.body["metadata"] for desired in plan.objects}
    words = [plan.status.target_revision, metadata["Pod"]["name"], metadata["Service"]["name"]]
    words += [value for entry in metadata.values() for value in entry["labels"].values()]
    assert [word for word in words if not re.fullmatch(LABEL_VALUE, word)] == []
    assert metadata["Service"]["name"][0].isalpha()


def test_the_operator_watches_no_secret_and_only_labelled_pods():
    selectors = {kind.name: selector for kind, selector in ClusterCache(SETTINGS).selectors.items()}
    assert "Secret" not in selectors
    assert selectors["Pod"] == ROLE_LABEL
    assert {name for name, selector in selectors.items() if not selector} == {"InferenceModel", "GpuNode", "Node"}


def test_no_model_can_fill_a_gpunode():
    tensor = {"shape": [4096], "data": [0.123456789] * 4096}
    world = World(alike(1), validation={"samples": [{"x": tensor, "y": tensor}]})
    assert world.status.last_failure_info.reason == "ModelTooLarge"
    assert world.assignment("n000") is None

    world = World(alike(1))
    world.annotate("enginefleet.dev/retry", "x" * 200_000)
    assert 0 < len(world.assignment("n000").retry) < 100


def test_no_model_can_fill_its_own_status():
    world = World(alike(1), env=[{"name": name, "value": "x" * 200_000} for name in "AB"])
    assert world.status.last_failure_info.reason == "ModelTooLarge"
    assert world.assignment("n000") is None


@pytest.mark.parametrize(("limits", "gpus"), [({"cpu": "9"}, 0), ({"nvidia.com/gpu": "2"}, 2)])
def test_a_pod_with_our_labels_counts_only_for_the_gpus_that_it_holds(limits, gpus):
    raw = {"metadata": {"name": "p"}, "spec": {"containers": [{"resources": {"limits": limits}}]}}
    assert Pod.parse(raw).demands.gpus == gpus
