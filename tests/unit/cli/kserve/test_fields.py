"""Each field of KServe's CRDs changes the InferenceModel, or is named with a reason.

The names are those of KServe's main branch in August 2026. With KSERVE_SOURCE set to a clone, its CRDs are walked too.
"""

import copy
import os
from functools import cache
from pathlib import Path

import pytest
import yaml

from enginefleet.cli.kserve.section import UNKNOWN, NotImportableError
from enginefleet.cli.kserve.translate import translate
from tests.unit.cli.kserve.services import llm_service, model, service

POD = """activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy enableServiceLinks
ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers hostname hostnameOverride imagePullSecrets
initContainers nodeName nodeSelector os overhead preemptionPolicy priority priorityClassName readinessGates
resourceClaims resources restartPolicy runtimeClassName schedulerName schedulingGates securityContext serviceAccount
serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain terminationGracePeriodSeconds tolerations
topologySpreadConstraints volumes"""
CONTAINER = """args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports readinessProbe
resizePolicy resources restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce
terminationMessagePath terminationMessagePolicy tty volumeDevices volumeMounts workingDir"""
FRAMEWORKS = "huggingface lightgbm onnx paddle pmml pytorch sklearn tensorflow triton xgboost"
EXTENSION = f"{CONTAINER} confidential protocolVersion runtimeVersion storage storageUri"
FIELDS = {
    "InferenceService": {
        "spec": "canary explainer predictor transformer",
        "spec.predictor": f"""{POD} {FRAMEWORKS} annotations autoScaling batcher canaryTrafficPercent
            containerConcurrency deploymentStrategy labels logger maxReplicas minReplicas model name scaleMetric
            scaleMetricType scaleTarget storageContainerName storageUris timeout workerSpec""",
        "spec.predictor.model": f"{EXTENSION} modelFormat runtime",
        "spec.predictor.model.modelFormat": "name version",
        "spec.predictor.model.resources": "claims limits requests",
        "spec.predictor.model.storage": "key parameters path schemaPath",
        "spec.predictor.storageUris[0]": "mountPath uri",
        "spec.predictor.containers[0]": CONTAINER,
        **dict.fromkeys(("spec.predictor.triton", "spec.predictor.onnx", "spec.predictor.huggingface"), EXTENSION),
    },
    "LLMInferenceService": {
        "spec": """annotations baseRefs kvCacheOffloading labels model parallelism prefill replicas rolloutStrategy
            router scaling storageInitializer template tracing worker""",
        "spec.model": "confidential criticality lora name uri",
        "spec.parallelism": "data dataLocal dataRPCPort expert pipeline tensor",
        "spec.scaling": "keda maxReplicas minReplicas wva",
        "spec.template": POD,
        "spec.template.containers[0]": CONTAINER,
    },
}
URI = "gs://other/place"
# For the fields that are read. Any other is named whatever it holds.
VALUES = {
    **dict.fromkeys(("maxReplicas", "minReplicas", "replicas", "tensor"), 4),
    **dict.fromkeys(("storageUri", "uri"), URI),
    **{key: {"team": "search"} for key in ("annotations", "labels", "nodeSelector")},
    **{key: {"cpu": 2} for key in ("requests", "limits")},
    **{key: [{"name": "other"}] for key in ("containers", "initContainers", "volumes", "volumeMounts", "baseRefs")},
    **{key: [{"name": "other"}] for key in ("env", "imagePullSecrets")},
    "affinity": {"podAffinity": {}},
    "args": ["--other"],
    "command": ["/other"],
    "model": {"modelFormat": {"name": "onnx"}, "storageUri": URI, "uri": URI},
    "modelFormat": {"name": "huggingface"},
    "mountPath": "/mnt/models/other",
    "parallelism": {"tensor": 2},
    "parameters": {"region": "other"},
    "predictor": model(storageUri=URI),
    "resources": {"limits": {"cpu": 2}},
    "scaling": {"minReplicas": 2},
    "storage": {"key": "other"},
    "storageUris": [{"uri": URI, "mountPath": "/other"}],
    "template": {"nodeSelector": {"team": "search"}},
    "tolerations": [{"operator": "Exists"}],
    "workerSpec": {},
}
NAMES_OF_CONTAINERS = ("model", "triton", "onnx", "huggingface", "containers[0]")


def base(kind, path):
    if kind == "LLMInferenceService":
        return llm_service(template={"containers": [{"name": "main"}]})
    key = (path.split(".")[2:] or ["model"])[0]
    container = {"args": ["tritonserver", "--model-store=s3://ml/bert"]}
    predictors = {
        "model": model(storage={}) if path.endswith("storage") else model(),
        "containers[0]": {"containers": [container]},
        "storageUris[0]": {"triton": {}, "storageUris": [{"uri": "s3://ml/bert"}]},
    }
    return service(predictors.get(key, {key: {"storageUri": "s3://ml/bert"}}))


def outcome(document):
    try:
        (result,) = translate([document], None, None)
    except NotImportableError as error:
        return None, {str(error)}
    return result.manifest, set(result.not_imported)


def is_decided(kind, path, field):
    changed = copy.deepcopy(document := base(kind, path))
    node = changed
    for step in path.split("."):
        node = node[step.removesuffix("[0]")][0] if step.endswith("[0]") else node.setdefault(step, {})
    node[field] = copy.deepcopy(VALUES.get(field, "other"))
    (before, said_before), (after, said) = outcome(document), outcome(changed)
    assert before, said_before
    news = " ".join(said - said_before)
    assert " must be " not in news
    is_named = field in news or "other" in news
    return f"{path}.{field}: {UNKNOWN}" not in news and (after != before or is_named)


@cache
def schemas(kind):
    files = Path(os.environ["KSERVE_SOURCE"], "config/crd/full").rglob(f"*_{kind.lower()}s.yaml")
    versions = [
        version for file in files for version in yaml.load(file.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    ]
    assert versions
    return [version["schema"]["openAPIV3Schema"] for version in versions]


def upstream_fields(kind, path):
    for node in schemas(kind) if os.environ.get("KSERVE_SOURCE") else ():
        for step in path.split("."):
            node = node["properties"][step.removesuffix("[0]")]
            node = node.get("items", node)
        yield from node["properties"]


@pytest.mark.parametrize(("kind", "path"), [(kind, path) for kind, paths in FIELDS.items() for path in paths])
def test_every_field_has_a_decision(kind, path):
    fields = {*FIELDS[kind][path].split(), *upstream_fields(kind, path)}
    if path.endswith(NAMES_OF_CONTAINERS) and path != "spec.model":
        fields.remove("name")  # no client sees it
    assert [field for field in sorted(fields) if not is_decided(kind, path, field)] == []


@pytest.mark.parametrize(("kind", "path"), [(kind, path) for kind, paths in FIELDS.items() for path in paths])
def test_a_new_field_has_no_decision(kind, path):
    assert not is_decided(kind, path, "brandNew")
