"""`enginefleet validate --server` against a real API server and its admission, mostly as a tenant."""

import json
import socket
from itertools import count

import pytest
import yaml
from click.testing import CliRunner

from e2e.cluster.control_plane import api_server
from e2e.cluster.shell import REPOSITORY, wait_until
from enginefleet.cli.main import main
from enginefleet.cli.validation.server.settings import DEFAULT_SOURCE_RESOURCES, DEFAULT_TRITON_IMAGE
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import DEPLOYMENT, INFERENCE_MODEL, LIMIT_RANGE, POD, QUOTA, SERVICE
from tests.api.tenants import NAMESPACE, put, tenant
from tests.chart.helm import render

_ADMISSION = "admissionregistration.k8s.io/v1"
_NUMBERS = count()
_CREATE_PODS = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}


def model(spec="", **metadata):
    spec = {"storageUri": "s3://bucket/model.onnx"} | yaml.safe_load(f"{{{spec}}}")
    return INFERENCE_MODEL.manifest({"name": "m", **metadata}, spec=spec)


def validate(kubeconfig, *documents, flags=()):
    arguments = ["validate", "-", "--server", f"--kubeconfig={kubeconfig}", *flags]
    return CliRunner().invoke(main, arguments, input=yaml.safe_dump_all(documents), catch_exceptions=False)


def problems(result):
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["valid"] else 1)
    return {problem["field"]: problem["message"] for problem in report["problems"]}


def error_line(result):
    """Returns the one line of a run that ended with no verdict."""
    assert result.exit_code == 1
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


class Team:
    """A fresh namespace that enforces `restricted`, and a user with the role `edit` there."""

    def __init__(self, kubeconfig):
        self.name, self.kube = f"dry-run-{next(_NUMBERS)}", Kube(kubeconfig=str(kubeconfig))
        self.kubeconfig = tenant(kubeconfig, self.name, "edit")
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        put(self.kube, NAMESPACE.manifest({"name": self.name, "labels": labels}))
        self._selector = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}}}

    def validate(self, *documents):
        return validate(self.kubeconfig, *documents, flags=["-n", self.name, "-o", "json"])

    def problems(self, spec=""):
        return problems(self.validate(model(spec)))

    def put(self, kind, **body):
        return put(self.kube, kind.manifest({"namespace": self.name, "name": "m"}, **body))

    def quota(self, hard, used=None):
        self.put(QUOTA, spec={"hard": hard}, status={"hard": hard, "used": dict.fromkeys(hard, "0") | (used or {})})
        self._await_refusal(
            "quota", {"limits": {name.removeprefix("requests."): 10**12 for name in hard if "/" in name}}
        )

    def policy(self, expression, message):
        spec = {
            "matchConstraints": {"resourceRules": [_CREATE_PODS], **self._selector},
            "validations": [{"expression": expression, "message": message}],
        }
        self._admission("ValidatingAdmissionPolicy", spec=spec)
        self._admission(
            "ValidatingAdmissionPolicyBinding", spec={"policyName": self.name, "validationActions": ["Deny"]}
        )
        self._await_refusal(message)

    def webhook(self, url):
        hook = {"name": "pods.example.com", "clientConfig": {"url": url}, "rules": [_CREATE_PODS], **self._selector}
        hook |= {"sideEffects": "None", "admissionReviewVersions": ["v1"]}
        self._admission("ValidatingWebhookConfiguration", webhooks=[hook])
        self._await_refusal("webhook")

    def _admission(self, kind, **body):
        put(self.kube, {"apiVersion": _ADMISSION, "kind": kind, "metadata": {"name": self.name}, **body})

    def _await_refusal(self, words, resources=None):
        """Admission learns of new rules a moment after they are stored."""
        security = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        security |= {"seccompProfile": {"type": "RuntimeDefault"}}
        container = {"name": "c", "image": "any", "securityContext": security, "resources": resources or {}}
        pod = POD.manifest({"namespace": self.name, "name": "probe"}, spec={"containers": [container]})

        def is_refused():
            try:
                self.kube.dry_run_create(POD, pod)
            except ApiError as error:
                return words in str(error)
            return False

        wait_until(f"a refusal with {words!r}", is_refused, timeout=30)


@pytest.fixture
def team(kubeconfig):
    team = Team(kubeconfig)
    yield team
    for found in list(team.kube.list(INFERENCE_MODEL, team.name)):
        team.kube.delete(INFERENCE_MODEL, team.name, found["metadata"]["name"], found["metadata"]["uid"])


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_the_examples_are_valid_and_nothing_is_stored(team):
    documents = [found for path in REPOSITORY.glob("examples/*.yaml") for found in yaml.safe_load_all(path.read_text())]
    for document in documents:
        document["metadata"].pop("namespace", None)
    assert problems(team.validate(*documents, model() | {"metadata": {"generateName": "m-"}})) == {}
    for kind in (INFERENCE_MODEL, POD, DEPLOYMENT, SERVICE):
        assert list(team.kube.list(kind, team.name)) == []


def test_a_stored_model_is_checked_as_an_update_and_stays_as_it_is(team):
    stored = team.put(INFERENCE_MODEL, spec=model("build: {precision: fp16}")["spec"])
    assert team.problems("modelFormat: {name: tensorrt-llm}, storageUri: 'hf://owner/repository'") == {}
    assert [*team.problems("suspend: true, tolerations: [{key: a}, {value: b}]")] == ["spec.tolerations[1]"]
    assert problems(team.validate(stored)) == {}
    assert team.kube.get(INFERENCE_MODEL, team.name, "m") == stored


def test_an_export_from_another_cluster_is_valid(team):
    assert problems(team.validate(model(resourceVersion="7", uid="0f0f", generation=3))) == {}


def test_pod_security_is_applied(team):
    found = team.problems("podAnnotations: {container.apparmor.security.beta.kubernetes.io/triton: unconfined}")
    assert "violates PodSecurity" in found["spec.podAnnotations"]


def test_of_two_missing_classes_one_is_named_with_its_own_message(team):
    found = team.problems("priorityClassName: urgent, runtimeClassName: absent")
    assert [*found] == ["spec.runtimeClassName"]
    assert 'RuntimeClass "absent" not found' in found["spec.runtimeClassName"]


def test_a_class_that_the_input_defines_need_not_exist_yet(team):
    priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}}
    result = team.validate(priority, model("priorityClassName: urgent"))
    assert problems(result) == {}
    assert "spec.priorityClassName was not checked" in result.stderr


def test_the_operators_own_resources_fit_a_limit_range_and_the_users_must(team):
    limit = {"type": "Container", "min": {"memory": "300Mi"}, "max": {"cpu": "2", "memory": "1Gi"}}
    team.put(LIMIT_RANGE, spec={"limits": [limit]})
    assert team.problems() == {}
    assert "maximum memory usage" in team.problems("resources: {limits: {memory: 2Gi}}")["spec.resources"]
    assert [*team.problems("sourceResources: {limits: {cpu: 3}}")] == ["spec.sourceResources"]


def test_a_quota_on_requests_needs_nothing_of_the_manifest(team):
    team.quota({"requests.cpu": "2", "requests.memory": "1Gi"})
    assert team.problems() == {}
    assert "exceeded quota" in team.problems("resources: {requests: {cpu: 3}}")["spec.resources"]


def test_a_quota_on_limits_asks_for_them(team):
    team.quota({"limits.memory": "8Gi"})
    assert "must specify limits.memory" in team.problems()["spec.resources"]
    assert team.problems("resources: {limits: {memory: 4Gi}}") == {}


def test_a_full_quota_is_no_fault_of_the_manifest(team):
    team.quota({"requests.nvidia.com/gpu": "1"}, used={"requests.nvidia.com/gpu": "1"})
    assert "no field of the manifest was found at fault" in error_line(team.validate(model()))
    assert team.problems("replicas: 0") == {}
    team.put(INFERENCE_MODEL, spec=model()["spec"])
    result = team.validate(model())
    assert problems(result) == {}
    assert "for now, the cluster refuses the Triton pod: exceeded quota" in result.stderr


def test_a_full_quota_of_models_gives_no_verdict(team):
    one = {"count/inferencemodels.enginefleet.dev": "1"}
    team.put(QUOTA, spec={"hard": one}, status={"hard": one, "used": one})
    wait_until("the quota", lambda: team.validate(model()).exit_code == 1, timeout=30)
    assert "exceeded quota" in error_line(team.validate(model()))


def test_a_policy_that_requires_a_label_names_pod_labels(team):
    team.policy("has(object.metadata.labels) && 'team' in object.metadata.labels", "the label team is required")
    assert "the label team is required" in team.problems()["spec.podLabels"]
    assert team.problems("podLabels: {team: a}") == {}


def test_a_refused_router_stops_only_a_model_that_needs_it(team):
    team.policy("object.metadata.?labels[?'enginefleet.dev/role'].orValue('router') != 'router'", "no proxies")
    assert team.problems() == {}
    for spec in ("autoscaling: {maxReplicas: 3, targetLatencyMs: 100}", "access: {tokenSecretName: tokens}"):
        assert "the cluster refuses the router pod" in error_line(team.validate(model(spec)))


def test_an_assumed_image_is_no_fault_of_the_manifest(team):
    team.policy("object.spec.containers.all(c, c.image.startsWith('mirror.test/'))", "use the mirror")
    line = error_line(team.validate(model("podLabels: {team: a}")))
    assert "no field of the manifest was found at fault" in line
    assert "use the mirror" in line

    revision = {"runtimeName": "default", "runtime": {"tritonImage": "mirror.test/triton"}, "sourceDigest": "a"}
    status = {"history": {"deployed": {"revision": revision, "drainSeconds": 5}}}
    put(team.kube, model(namespace=team.name, name="neighbour") | {"status": status})
    assert team.problems() == {}


def test_a_webhook_that_is_down_gives_no_verdict(team, closed_port):
    team.webhook(f"https://127.0.0.1:{closed_port}")
    assert "the dry run failed" in error_line(team.validate(model("podLabels: {team: a}")))


def test_a_missing_right_or_namespace_is_one_line(kubeconfig, team):
    viewer = tenant(kubeconfig, team.name, "view")
    assert f"needs the role `edit` in namespace {team.name}" in error_line(validate(viewer, model(namespace=team.name)))
    assert error_line(validate(kubeconfig, model(namespace="absent"))) == "Error: the cluster has no namespace absent"
    assert f"but --namespace is {team.name}" in error_line(team.validate(model(namespace="other")))


def test_an_unreachable_cluster_is_one_line(kubeconfig, closed_port):
    config = json.loads(kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{closed_port}"
    (path := kubeconfig.with_name("kubeconfig-unreachable")).write_text(json.dumps(config))
    assert "the API server did not answer" in error_line(validate(path, model()))


def test_a_cluster_from_before_the_install_to_after_it():
    with api_server() as kubeconfig:
        kube = Kube(kubeconfig=str(kubeconfig))

        def as_admin(spec="", namespace="default"):
            return validate(kubeconfig, model(spec, namespace=namespace), flags=["-o", "json"])

        assert "has no InferenceModel CRD" in error_line(as_admin())

        crd = yaml.safe_load((REPOSITORY / "crds/inferencemodels.yaml").read_text())
        spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
        del spec["properties"]["access"]
        spec["x-kubernetes-validations"] = [
            r for r in spec["x-kubernetes-validations"] if "self.access" not in r["rule"]
        ]
        put(kube, crd)
        wait_until("the CRD", lambda: as_admin().exit_code == 0)
        assert "the chart's values could not be read" in as_admin().stderr
        assert "CRDs of an earlier release" in problems(as_admin("access: {from: []}"))["spec.access"]

        put(kube, NAMESPACE.manifest({"name": "fleet"}))
        for manifest in render("--namespace=fleet", "--set=runtimes.default.tritonImage=mirror.test/triton"):
            if manifest["metadata"]["name"] == "enginefleet-operator":
                put(kube, manifest)
        team = Team(kubeconfig)
        team.policy("object.spec.containers.all(c, c.image != 'any' && !c.image.startsWith('nvcr.io/'))", "no nvcr")
        assert problems(result := as_admin(namespace=team.name)) == {}
        assert result.stderr == ""
        assert "there is no runtime 'other'" in problems(as_admin("runtime: other"))["spec.runtime"]
        assert [*problems(as_admin("fallbackRuntimes: [other]"))] == ["spec.fallbackRuntimes"]


def test_the_assumed_defaults_are_the_charts():
    values = yaml.safe_load((REPOSITORY / "charts/enginefleet/values.yaml").read_text())
    assert values["runtimes"]["default"]["tritonImage"] == DEFAULT_TRITON_IMAGE
    assert values["source"]["resources"] == DEFAULT_SOURCE_RESOURCES.to_json()
