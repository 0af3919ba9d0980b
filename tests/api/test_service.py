"""`spec.service`, as a real API server judges and applies it."""

import pytest
from pydantic import ValidationError

from enginefleet.api.model import InferenceModel
from enginefleet.controller.manifests.service import service
from enginefleet.controller.views import Role
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import INFERENCE_MODEL, SERVICE


@pytest.fixture
def kube(kubeconfig):
    return Kube(kubeconfig=str(kubeconfig))


def manifest(**settings):
    spec = {"storageUri": "https://models.test/m.onnx", "service": settings}
    return INFERENCE_MODEL.manifest({"namespace": "default", "name": "exposed"}, spec=spec)


def applied(kube, role=Role.SERVER, **settings):
    model = InferenceModel.model_validate(kube.apply(INFERENCE_MODEL, manifest(**settings), "user"))
    return kube.apply(SERVICE, service(model, {"team": "a"}, role).body, "operator")


def test_each_edit_reaches_the_same_service(kube):
    labels = {"team": "b", "tier": "", "app.kubernetes.io/managed-by": "me"}
    first = applied(kube, type="LoadBalancer", labels=labels, annotations={"cloud.test/internal": "$(yes)\n"})
    assert first["spec"]["type"] == "LoadBalancer"
    assert first["metadata"]["annotations"] == {"cloud.test/internal": "$(yes)\n"}
    assert [first["metadata"]["labels"][key] for key in labels] == ["b", "", "enginefleet"]

    second = applied(kube, Role.SOURCE, type="NodePort")
    assert second["spec"]["ports"] == first["spec"]["ports"]
    assert second["spec"]["selector"]["enginefleet.dev/role"] == "source"
    assert not second["metadata"].get("annotations")
    assert second["metadata"]["labels"]["team"] == "a"
    assert "tier" not in second["metadata"]["labels"]

    third = applied(kube, type="ClusterIP")
    assert third["spec"]["type"] == "ClusterIP"
    assert third["spec"]["clusterIP"] == first["spec"]["clusterIP"]
    assert "nodePort" not in str(third["spec"]["ports"])


def test_the_largest_settings_make_a_valid_service(kube):
    keys = [f"{'d' * 253}/{index:063}" for index in range(32)]
    made = applied(kube, labels=dict.fromkeys(keys, "v" * 63), annotations=dict.fromkeys(keys, "v" * 4096))
    assert set(made["metadata"]["annotations"]) == set(keys) < set(made["metadata"]["labels"])


@pytest.mark.parametrize(
    "settings",
    [
        {"type": "ExternalName"},
        {"labels": {"team": "a b"}},
        {"labels": {"team": "a\n"}},
        {"labels": {"a b": "c"}},
        {"labels": {"enginefleet.dev/namespace": "theirs"}},
        {"labels": {f"k{index}": "" for index in range(33)}},
        {"annotations": {"a/b/c": ""}},
        {"annotations": {"a\n": ""}},
        {"annotations": {f"{'d' * 254}/k": ""}},
        {"annotations": {"enginefleet.dev/applied": ""}},
        {"annotations": {"k": "v" * 4097}},
    ],
    ids=lambda settings: str(settings)[:48],
)
def test_the_api_server_and_the_types_refuse_alike(kube, settings):
    (field,) = settings
    with pytest.raises(ApiError, match=f"spec.service.{field}"):
        kube.apply(INFERENCE_MODEL, manifest(**settings), "user")
    with pytest.raises(ValidationError, match="service"):
        InferenceModel.model_validate(manifest(**settings))
