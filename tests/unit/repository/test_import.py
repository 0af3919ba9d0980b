"""`enginefleet import`."""

import pytest
import yaml
from click.testing import CliRunner

from e2e import models
from enginefleet.cli.main import main
from tests.unit.repository.saved import saved

PLACEMENT = {
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "team", "operator": "Exists"}],
    "serviceAccountName": "reader",
}
GPU = {"nvidia.com/gpu": 1}


def imported(*arguments, given=None):
    result = CliRunner().invoke(main, ["import", *map(str, arguments)], input=given, catch_exceptions=False)
    if result.exit_code:
        return None, result.stderr
    assert CliRunner().invoke(main, ["validate", "-"], input=result.stdout).exit_code == 0
    return yaml.safe_load(result.stdout), result.stderr


def service(predictor, metadata=None, **spec):
    metadata = {"name": "bert", "namespace": "search", **(metadata or {})}
    head = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService", "metadata": metadata}
    return imported(
        "-", given=yaml.safe_dump(head | {"spec": {"predictor": predictor, **spec}, "status": {"url": "x"}})
    )


def test_a_service_keeps_its_name_source_replicas_resources_placement_and_account():
    model = {"modelFormat": {"name": "triton"}, "storageUri": "s3://models/bert", "protocolVersion": "v2"}
    model["resources"] = {"limits": {"memory": "8Gi", **GPU}, "requests": {"cpu": 0.5, **GPU}}
    annotations = {"serving.kserve.io/storageSecretName": "s3", "owner": "ann"}
    predictor = {"model": model, "minReplicas": 3, "maxReplicas": 3, **PLACEMENT}
    manifest, notes = service(predictor, {"annotations": annotations, "uid": "1234"})
    assert manifest["metadata"] == {"name": "bert", "namespace": "search", "annotations": {"owner": "ann"}}
    assert manifest["spec"] == {
        "modelFormat": {"name": "triton"},
        "storageUri": "s3://models/bert",
        "secretName": "s3",
        "replicas": 3,
        "resources": {"requests": {"cpu": "0.5"}, "limits": {"memory": "8Gi"}},
        **PLACEMENT,
    }
    (note,) = notes.splitlines()[1:]
    assert "access.from" in note


def test_all_that_is_left_behind_is_listed():
    triton = {"storageUri": "gs://a/b", "args": ["--log-verbose=1"], "resources": {"limits": {"nvidia.com/gpu": 2}}}
    predictor = {"triton": triton, "minReplicas": 0, "maxReplicas": 5, "newField": True}
    manifest, notes = service(
        predictor, {"annotations": {"autoscaling.knative.dev/target": "5"}}, transformer={"containers": [{}]}
    )
    assert manifest["spec"]["replicas"] == 1
    named = [
        "minReplicas: 0",
        "maxReplicas",
        "newField",
        "--log_verbose",
        "gpu: 2",
        "knative.dev/target",
        "spec.transformer",
    ]
    assert [words for words in named if words not in notes] == []


def test_a_lone_onnx_file_and_a_language_model_get_their_formats():
    manifest, _ = service({"onnx": {"storageUri": "https://models.test/a.onnx?signed=1"}})
    assert manifest["spec"]["modelFormat"] == {"name": "onnx"}
    arguments = ["--model_id=team/chat", "--model_revision", "v2", "--max-model-len=4096"]
    spec = service({"model": {"modelFormat": {"name": "huggingface"}, "args": arguments}})[0]["spec"]
    assert (spec["storageUri"], spec["protocol"], spec["build"]) == (
        "hf://team/chat@v2",
        "openai",
        {"llm": {"maxSeqLen": 4096}},
    )


@pytest.mark.parametrize(
    ("predictor", "words"),
    [
        ({"sklearn": {"storageUri": "gs://a/b"}}, "the format sklearn is not served by Triton"),
        ({"containers": [{}]}, "names no model"),
        ({"triton": {}}, "--storage-uri"),
        ({"triton": "gs://a/b"}, "triton must be a mapping"),
        ({"triton": {"storageUri": "https://models.test/all.tar.gz"}}, "A web server cannot list one"),
    ],
)
def test_what_would_not_pass_validate_is_refused(predictor, words):
    manifest, error = service(predictor)
    assert manifest is None
    assert words in error


def test_a_repository_keeps_on_onnx_runtime_what_tensorrt_cannot_take(tmp_path):
    directory = saved(tmp_path / "My_Models", {"odd/1/model.onnx": models.unknown_operator().SerializeToString()})
    assert "--storage-uri" in imported(directory)[1]
    manifest, notes = imported(directory, "--storage-uri=pvc://claim/models", "-n", "search")
    assert manifest["metadata"] == {"name": "my-models", "namespace": "search"}
    assert manifest["spec"]["models"] == {"odd": {"backend": "onnxruntime"}}
    assert "an engine for model 'odd'" in notes
