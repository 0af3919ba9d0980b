"""`spec.access`: the CRD, `enginefleet validate` and a real NetworkPolicy take and refuse the same peers."""

import pytest
import yaml

from enginefleet.api.model import InferenceModel
from enginefleet.cli.validation.offline import check_document
from enginefleet.controller.manifests.network_policy import network_policy
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import INFERENCE_MODEL, NETWORK_POLICY
from tests.unit.controller.world import SETTINGS


@pytest.fixture(scope="module")
def kube(kubeconfig):
    kube = Kube(kubeconfig=str(kubeconfig))
    yield kube
    if model := kube.get(INFERENCE_MODEL, "default", "shared"):
        kube.delete(INFERENCE_MODEL, "default", "shared", model["metadata"]["uid"])


def manifest(peers):
    spec = {"storageUri": "https://models.test/m.onnx", "access": {"from": yaml.safe_load(f"[{peers}]")}}
    return INFERENCE_MODEL.manifest({"namespace": "default", "name": "shared"}, spec=spec)


@pytest.mark.parametrize(
    "peers",
    [
        "",
        "{namespaceSelector: {}}",
        "{namespaceSelector: {matchLabels: {}, matchExpressions: []}, podSelector: {matchLabels: {app: ''}}}",
        "{podSelector: {matchExpressions: [{key: a.io/b, operator: Exists, values: []}]}}",
        "{namespaceSelector: {matchExpressions: [{key: team, operator: NotIn, values: ['', a]}]}}",
        "{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}, {ipBlock: {cidr: '2001:DB8::/64', except: []}}",
    ],
)
def test_a_valid_peer_makes_a_policy_that_is_stored_as_it_was_sent(kube, peers):
    assert check_document(manifest(peers))[1] == []
    model = InferenceModel.model_validate(kube.apply(INFERENCE_MODEL, manifest(peers), "user"))
    policy = network_policy(model, {}, SETTINGS).body
    assert kube.apply(NETWORK_POLICY, policy, "operator")["spec"] == policy["spec"]


@pytest.mark.parametrize(
    ("peers", "field"),
    [
        ("{}", ""),
        ("{namespaceSelector: null}", ""),
        ("{ipBlock: {cidr: 10.0.0.0/8}, podSelector: {}}", ""),
        ("{ipBlock: {}}", ".ipBlock.cidr"),
        *(
            (f"{{ipBlock: {{cidr: '{cidr}'}}}}", ".ipBlock.cidr")
            for cidr in ("", "10.0.0.7", "10.0.0.7/8", "10.0.0.0/33", "10.0.0.0/08", "010.0.0.0/8", "::ffff:0:0/96")
        ),
        *(
            (f"{{ipBlock: {{cidr: 10.0.0.0/8, except: ['{part}']}}}}", ".ipBlock.except")
            for part in ("10.0.0.0/8", "11.0.0.0/16", "::/16", "ten")
        ),
        ("{podSelector: {matchLabels: {a b: c}}}", ".podSelector.matchLabels"),
        ("{podSelector: {matchLabels: {a: b c}}}", ".podSelector.matchLabels.a"),
        ("{podSelector: {matchExpressions: [{key: '', operator: Exists}]}}", ".podSelector.matchExpressions[0].key"),
        *(
            (f"{{podSelector: {{matchExpressions: [{{key: a, {rest}}}]}}}}", ".podSelector.matchExpressions[0].values")
            for rest in ("operator: NotIn", "operator: In, values: []", "operator: Exists, values: [b]")
        ),
    ],
)
def test_a_wrong_peer_is_refused_by_its_field(kube, peers, field):
    field = f"spec.access.from[0]{field}"
    assert [finding.field for finding in check_document(manifest(peers))[1]] == [field]
    with pytest.raises(ApiError) as refusal:
        kube.create(INFERENCE_MODEL, manifest(peers) | {"metadata": {"namespace": "default", "name": "refused"}})
    assert f"{field}:" in str(refusal.value)


@pytest.mark.parametrize("secret", ["tokenSecretName", "tlsSecretName"])
@pytest.mark.parametrize(
    ("name", "more", "field"),
    [
        ("model.example.com", {"replicas": 256}, None),
        ("", {}, "spec.access.{}"),
        ("other/tokens", {}, "spec.access.{}"),
        ("Tokens", {}, "spec.access.{}"),
        ("tokens", {"router": {"enabled": False}}, "spec.access.{}"),
        ("tokens", {"replicas": 257}, "spec.replicas"),
    ],
)
def test_tokens_and_tls_need_a_secrets_name_and_the_router(kube, secret, name, more, field):
    model = manifest("")
    model["spec"] |= {"access": {secret: name}} | more
    assert [finding.field for finding in check_document(model)[1]] == ([field.format(secret)] if field else [])
    if not field:
        assert kube.apply(INFERENCE_MODEL, model, "user")["spec"]["access"] == {secret: name}
        return
    with pytest.raises(ApiError) as refusal:
        kube.apply(INFERENCE_MODEL, model, "user")
    assert f"{field.format(secret)}:" in str(refusal.value)
