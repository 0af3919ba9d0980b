"""The API server and `enginefleet validate` judge a manifest alike."""

import json
from functools import reduce

import pytest
import yaml
from click.testing import CliRunner
from kubernetes import config, dynamic
from kubernetes.dynamic.exceptions import DynamicApiError

from e2e.cluster.shell import REPOSITORY
from enginefleet.api.crd.definitions import openapi_schema
from enginefleet.api.generate.files import generated_files
from enginefleet.api.model import InferenceModel
from enginefleet.cli.main import main

_SHAPES = "spec.build.profiles[0]"
_LLM = "modelFormat: {name: tensorrt-llm}"
_REPOSITORY = "modelFormat: {name: triton}"
_CHECKPOINT = f"{_LLM}, storageUri: 'hf://owner/repository'"

# What to change in a minimal manifest, as YAML, and the field that both must then name.
BAD = [
    ("spec.storageUri: null", "spec.storageUri"),
    ("spec.storageUri: ftp://models.test/model.onnx", "spec.storageUri"),
    ("spec.storageUri: /models/model.onnx", "spec.storageUri"),
    ("spec.storageUri: hf://owner", "spec.storageUri"),
    ("spec.storageUri: s3://bucket", "spec.storageUri"),
    ("spec.sha256: abc", "spec.sha256"),
    ("spec.modelFormat.name: pytorch", "spec.modelFormat.name"),
    ("spec.build.llm.maxBatchSize: 8", "spec.build.llm"),
    ("spec.build.llm.tensorParallelism: 2", "spec.build.llm"),
    (f"spec: {{{_LLM}, storageUri: 'hf://owner'}}", "spec.storageUri"),
    (f"spec: {{{_CHECKPOINT}, build: {{precision: fp16}}}}", "spec.build.precision"),
    (f"spec: {{{_CHECKPOINT}, build: {{maxBatchSize: 8}}}}", "spec.build.maxBatchSize"),
    (f"spec: {{{_CHECKPOINT}, triton: {{dynamicBatching: {{enabled: false}}}}}}", "spec.triton"),
    (f"spec: {{{_CHECKPOINT}, validation: {{maxRelativeError: 0.1}}}}", "spec.validation.maxRelativeError"),
    ("spec.protocol: openai", "spec.protocol"),
    ("spec.validation.prompts: [{prompt: a, contains: b}]", "spec.validation.prompts"),
    ("spec.models.net.precision: fp16", "spec.models"),
    (f"spec: {{{_REPOSITORY}, storageUri: 'https://models.test/repository'}}", "spec.storageUri"),
    (f"spec: {{{_REPOSITORY}, storageUri: 's3://bucket', sha256: {'a' * 64}}}", "spec.sha256"),
    (f"spec: {{{_REPOSITORY}, storageUri: 's3://bucket', triton: {{instanceCount: 2}}}}", "spec.triton"),
    (f"spec: {{{_CHECKPOINT}, build: {{llm: {{dtype: int4}}}}}}", "spec.build.llm.dtype"),
    (f"spec: {{{_CHECKPOINT}, build: {{llm: {{maxInputLen: 9, maxSeqLen: 9}}}}}}", "spec.build.llm.maxInputLen"),
    ("spec.replicas: -1", "spec.replicas"),
    ("spec.replicas: '3'", "spec.replicas"),
    ("spec.replicas: 1.5", "spec.replicas"),
    ("spec.replicas: true", "spec.replicas"),
    ("spec.suspend: 'true'", "spec.suspend"),
    ("spec.replica: 3", "spec.replica"),
    ("spec.storage_uri: s3://bucket/key", "spec.storage_uri"),
    ("spec.build: fp16", "spec.build"),
    ("spec.build.precision: int4", "spec.build.precision"),
    ("spec.build.precision: int8", "spec.validation"),
    (
        "spec: {storageUri: 's3://b/m', build: {precision: auto}, validation: {samplesUri: '', samples: []}}",
        "spec.validation",
    ),
    ("spec.classOverrides: [{selector: {products: [L4]}, precision: fp8}]", "spec.validation"),
    (f"spec: {{{_REPOSITORY}, storageUri: 's3://bucket', build: {{precision: auto}}}}", "spec.build"),
    (f"spec: {{{_REPOSITORY}, storageUri: 's3://bucket', tuning: {{}}}}", "spec.tuning"),
    (f"spec: {{{_CHECKPOINT}, tuning: {{enabled: true}}}}", "spec.tuning"),
    ("spec.tuning.maxLatencyMs: 0", "spec.tuning.maxLatencyMs"),
    ("spec.validation.minCosine: 0.9", "spec.validation"),
    ("spec.validation: {minTopClassAgreement: 0.9, samplesUri: 's3://b/s', compareOutputs: false}", "spec.validation"),
    (
        "spec: {storageUri: 's3://b/m', build: {precision: int8},"
        " validation: {samplesUri: 's3://b/s', compareOutputs: false}}",
        "spec.validation.compareOutputs",
    ),
    ("spec.validation.minCosine: 99", "spec.validation.minCosine"),
    ("spec.build.precision: FP16", "spec.build.precision"),
    ("spec.build.maxBatchSize: 0", "spec.build.maxBatchSize"),
    ("spec.build.maxBatchsize: 8", "spec.build.maxBatchsize"),
    ("spec.build.optimizationLevel: 6", "spec.build.optimizationLevel"),
    ("spec.build.profiles: {x: {min: [1], opt: [1], max: [1]}}", "spec.build.profiles"),
    ("spec.build.profiles: [{}]", _SHAPES),
    ("spec.build.profiles: [{x: {min: [1, 9], opt: [1, 8], max: [1, 8]}}]", f"{_SHAPES}.x.min"),
    ("spec.build.profiles: [{x: {min: [2], opt: [1], max: [8]}}]", f"{_SHAPES}.x.min"),
    ("spec.build.profiles: [{x: {min: [1], opt: [9], max: [8]}}]", f"{_SHAPES}.x.opt"),
    ("spec.build.profiles: [{x: {min: [1], opt: [1, 1], max: [1, 1]}}]", f"{_SHAPES}.x"),
    ("spec.build.profiles: [{x: {min: [1], max: [8]}}]", f"{_SHAPES}.x.opt"),
    ("spec.build.profiles: [{x: {min: [-1], opt: [1], max: [8]}}]", f"{_SHAPES}.x.min[0]"),
    ("spec.build.profiles: [{x: {min: 1x3, opt: [1], max: [8]}}]", f"{_SHAPES}.x.min"),
    ("spec.build.profiles: [{x: {min: [1], opt: [1], max: [8], step: [1]}}]", f"{_SHAPES}.x.step"),
    ("spec.validation.maxRelativeError: 0", "spec.validation.maxRelativeError"),
    ("spec.validation.maxRelativeError: 1%", "spec.validation.maxRelativeError"),
    ("spec.validation.samples: [{x: {shape: [1], data: []}}]", "spec.validation.samples[0].x.data"),
    ("spec.triton.instanceCount: 0", "spec.triton.instanceCount"),
    ("spec.triton.dynamicBatching: true", "spec.triton.dynamicBatching"),
    ("spec.acceleratorSelector.minComputeCapability: 8.6", "spec.acceleratorSelector.minComputeCapability"),
    ("spec.acceleratorSelector.minComputeCapability: sm_86", "spec.acceleratorSelector.minComputeCapability"),
    (
        "spec.acceleratorSelector: {minComputeCapability: '10.0', maxComputeCapability: '9.0'}",
        "spec.acceleratorSelector.minComputeCapability",
    ),
    ("spec.rollout.progressDeadlineSeconds: 888888888888", "spec.rollout.progressDeadlineSeconds"),
    ("spec.resources.limits.memory: 3GB", "spec.resources.limits.memory"),
    ("spec.placement.spareNodes: -1", "spec.placement.spareNodes"),
    ("spec.rollout.drainSeconds: 1", "spec.rollout.drainSeconds"),
    ("spec.nodeSelector: {gpu: true}", "spec.nodeSelector.gpu"),
    ("spec.tolerations: [{operator: exists}]", "spec.tolerations[0].operator"),
    ("spec.env: [{name: THREADS, value: 4}]", "spec.env[0].value"),
    ("spec.resources.limits.cpu: 0.5", "spec.resources.limits.cpu"),
    ("spec.tracing: {}", "spec.tracing.endpoint"),
    ("spec.tracing.endpoint: http://collector:4317", "spec.tracing.endpoint"),
    ("spec.tracing.endpoint: https://user:secret@collector", "spec.tracing.endpoint"),
    ("spec.tracing.endpoint: http://$(HOST_IP):4318", "spec.tracing.endpoint"),
    ("spec.tracing.endpoint: http://collector:65536", "spec.tracing.endpoint"),
    ("spec.tracing: {endpoint: 'http://collector:4318', sampleRate: 10}", "spec.tracing.sampleRate"),
    ("replicas: 3", "replicas"),
    ("metadata.name: My_Model", "metadata.name"),
    ("metadata.name: null", "metadata.name"),
    ("metadata.lables: {team: a}", "metadata.lables"),
    ("metadata.labels: {team: a b}", "metadata.labels.team"),
    ("metadata.annotations: {a b: c}", "metadata.annotations.a b"),
]
GOOD = [
    "spec: {storageUri: 's3://b/m', build: {precision: auto}, tuning: {}, validation: {samplesUri: 's3://b/s.npz'}}",
    "spec.replicas: 0",
    "spec.build: null",
    "spec.build.llm: {}",
    f"spec: {{{_LLM}, storageUri: 'pvc://claim'}}",
    f"spec: {{{_CHECKPOINT}, build: {{scope: Node, profiles: [], llm: {{maxBatchSize: 32, tensorParallelism: 2}}}}}}",
    f"spec: {{{_CHECKPOINT}, triton: {{instanceCount: 1, dynamicBatching: {{}}}}, validation: {{samples: []}}}}",
    "spec.storageUri: https://models.test:8443/a b/model.onnx?signature=1",
    "spec.storageUri: hf://owner/repository@v1/onnx/model.onnx",
    "spec.storageUri: hf://owner/repository:v1",
    f"spec: {{{_CHECKPOINT}, protocol: openai, validation: {{prompts: [{{prompt: a, contains: b}}]}}}}",
    f"spec: {{{_REPOSITORY}, storageUri: 'oci://registry.test/models:1', models: {{a: {{backend: onnxruntime}}}}}}",
    "spec.storageUri: gs://bucket/model.onnx",
    "spec.storageUri: pvc://claim/model.onnx",
    f"spec.sha256: {'aB' * 32}",
    "spec.build: {precision: fp16, maxBatchSize: 8, workspaceMiB: 1024, optimizationLevel: 0, scope: Node}",
    "spec.build.profiles: [{'*': {min: [0, 1], opt: [1, 1], max: [8, 1]}, 'in:0': {min: [1], opt: [1], max: [1]}}]",
    "spec.validation: {maxRelativeError: 1, samples: [{x: {shape: [1, 2], data: [1, -0.5]}}]}",
    "spec.triton: {dynamicBatching: {preferredBatchSizes: [4]}, warmup: true}",
    "spec.acceleratorSelector: {minComputeCapability: '9.0', maxComputeCapability: '10.0'}",
    "spec.resources: {limits: {cpu: 2, memory: 4Gi}, requests: {cpu: 500m}}",
    "spec.env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]",
    "spec.affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: zone}]}}",
    "spec.tracing.endpoint: collector.monitoring:4318",
    "spec.tracing: {endpoint: 'https://[fd00::1]:43170/otlp/v1/traces', sampleRate: 1}",
    "metadata: {name: 7.b-c, labels: {app.kubernetes.io/name: A_b, empty: ''}, annotations: {Note: any text}}",
    "metadata: {generateName: model-}",
]


def manifest(change: str) -> dict:
    document = {
        "apiVersion": "enginefleet.dev/v1alpha1",
        "kind": "InferenceModel",
        "metadata": {"name": "model"},
        "spec": {"storageUri": "s3://bucket/model.onnx"},
    }
    ((path, value),) = yaml.safe_load(change).items()
    *parents, last = path.split(".")
    reduce(lambda node, step: node.setdefault(step, {}), parents, document)[last] = value
    return document


def validated(document: dict) -> list[str]:
    result = CliRunner().invoke(main, ["validate", "-o", "json", "-"], input=yaml.safe_dump(document))
    return [problem["field"] for problem in json.loads(result.stdout)["problems"]]


@pytest.fixture(scope="module")
def create(kubeconfig):
    """A dry run with strict fields, as kubectl asks for."""
    client = dynamic.DynamicClient(config.new_client_from_config(str(kubeconfig)), discoverer=lambda *_: None)
    path = "/apis/enginefleet.dev/v1alpha1/namespaces/default/inferencemodels"

    def post(document: dict) -> dict:
        query = [("dryRun", "All"), ("fieldValidation", "Strict")]
        return json.loads(client.request("post", path, body=document, query_params=query, serialize=False).data)

    return post


def test_the_generated_files_are_current():
    stale = [
        path for path, content in generated_files(REPOSITORY).items() if (REPOSITORY / path).read_text() != content
    ]
    assert not stale, "run `make generate`"


@pytest.mark.parametrize(("change", "field"), BAD, ids=[change for change, _ in BAD])
def test_both_refuse_and_name_the_field(create, change, field):
    with pytest.raises(DynamicApiError) as raised:
        create(manifest(change))

    # The API server writes a map's key in either way, and of metadata it names only the map.
    message = json.loads(raised.value.body)["message"].replace("[x]", ".x")
    assert (".".join(field.split(".")[:2]) if field.startswith("metadata") else field) in message
    assert validated(manifest(change)) == [field]


@pytest.mark.parametrize("change", GOOD)
def test_both_accept_and_the_operator_reads_what_was_stored(create, change):
    document = manifest(change)
    stored = InferenceModel.model_validate(create(document))

    assert validated(document) == []
    written = {key: value for key, value in document["spec"].items() if value is not None}
    assert stored.spec == type(stored.spec).model_validate(written)


def test_every_whole_number_and_length_of_a_spec_has_a_bound():
    def unbounded(node, path):
        if not (node.keys() & {"enum", "properties", "maximum", "maxLength", "maxItems", "maxProperties"}):
            yield from (
                []
                if node.get("type") in ("boolean", "number") or node.get("x-kubernetes-preserve-unknown-fields")
                else [path]
            )
        children = node.get("properties", {}) | {
            key: node[key] for key in ("items", "additionalProperties") if key in node
        }
        for name, child in children.items():
            yield from unbounded(child, f"{path}.{name}")

    assert list(unbounded(openapi_schema(InferenceModel)["properties"]["spec"], "spec")) == []
    assert validated(manifest(f"spec.secretName: {'s' * 5000}")) == ["spec.secretName"]


def test_the_examples_are_accepted(create):
    documents = [
        found for path in (REPOSITORY / "examples").glob("*.yaml") for found in yaml.safe_load_all(path.read_text())
    ]
    models = [document for document in documents if document["kind"] == "InferenceModel"]
    assert models
    for model in models:
        model["metadata"].pop("namespace", None)
        assert validated(model) == []
        assert create(model)["spec"]["storageUri"] == model["spec"]["storageUri"]
