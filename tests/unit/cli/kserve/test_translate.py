"""`enginefleet import` of KServe's services."""

import copy
import json

import pytest
from click.testing import CliRunner

from enginefleet.cli.kserve.section import NotImportableError
from enginefleet.cli.kserve.translate import translate
from enginefleet.cli.main import main
from enginefleet.cli.validation.offline import check_document
from tests.unit.cli.kserve.services import GPU, from_secret, imported, kserve_object, llm_service, model, service

PLACEMENT = {
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "team", "operator": "Exists"}],
    "serviceAccountName": "reader",
}
CLAIM = {"volumes": [{"name": "disk", "persistentVolumeClaim": {"claimName": "weights"}}]}


def unsaid(outcome, *phrases):
    assert outcome.manifest, outcome.said
    return [phrase for phrase in phrases if phrase not in outcome.said]


def chat(*arguments, name="huggingface", **fields):
    return service(model(name, args=list(arguments), **fields))


def test_a_service_keeps_its_name_source_replicas_resources_placement_and_account():
    resources = {"limits": {"memory": "8Gi", "nvidia.com/gpu": 1}, "requests": {"cpu": 0.5, "nvidia.com/gpu": 1}}
    predictor = model(protocolVersion="v2", resources=resources) | {"minReplicas": 3, "maxReplicas": 3, **PLACEMENT}
    annotations = {"serving.kserve.io/storageSecretName": "s3", "owner": "ann"}
    outcome = imported(service(predictor, annotations=annotations, uid="1234") | {"status": {"url": "x"}})
    assert outcome.manifest["metadata"] == {"name": "bert", "namespace": "search", "annotations": {"owner": "ann"}}
    assert outcome.spec == {
        "modelFormat": {"name": "triton"},
        "storageUri": "s3://ml/bert",
        "secretName": "s3",
        "replicas": 3,
        "resources": {"requests": {"cpu": "0.5"}, "limits": {"memory": "8Gi"}},
        "podAnnotations": {"owner": "ann"},
        **PLACEMENT,
    }
    address, callers = outcome.said.splitlines()[1:]
    assert "http://bert:8000" in address
    assert "access.from" in callers


def test_all_that_is_not_imported_is_listed():
    triton = {"storageUri": "gs://a/b", "args": ["--log-verbose=1"], "resources": {"limits": {"nvidia.com/gpu": 2}}}
    predictor = {"triton": triton, "minReplicas": 0, "maxReplicas": 5, "newField": True, "logger": {}}
    given = service(
        predictor, {"transformer": {"containers": [{}]}}, annotations={"autoscaling.knative.dev/target": "5"}
    )
    outcome = imported(given, kserve_object("TrainedModel", {}, name="extra"))
    assert outcome.spec["replicas"] == 1
    phrases = ("minReplicas: 0", "maxReplicas", "newField", "--log-verbose", "2 GPUs", "knative.dev/target", ".logger")
    assert unsaid(outcome, *phrases, "spec.transformer", "TrainedModel extra", "set `autoscaling`") == []


def test_annotations_that_changed_the_pods_still_do():
    annotations = {"serving.kserve.io/stop": "true", "serving.kserve.io/gke-accelerator": "nvidia-l4"}
    labels = {"azure.workload.identity/use": "true", "networking.kserve.io/visibility": "cluster-local"}
    outcome = imported(service(model() | {"minReplicas": 2, **PLACEMENT}, annotations=annotations, labels=labels))
    assert outcome.spec["replicas"] == 0
    assert outcome.spec["nodeSelector"] == {"pool": "gpu", "cloud.google.com/gke-accelerator": "nvidia-l4"}
    assert outcome.spec["podLabels"] == {"azure.workload.identity/use": "true"}
    assert unsaid(outcome, "the label networking.kserve.io/visibility") == []


@pytest.mark.parametrize("text", ["n", "Y", "1e3", "0o17", "089"])
def test_text_that_kubectl_would_read_as_something_else_is_quoted(text):
    given = json.dumps(service(model(env=[{"name": "A", "value": text}])))
    assert f"value: '{text}'\n" in CliRunner().invoke(main, ["import", "-"], input=given).stdout


def test_gpus_are_told_from_other_resources():
    limits = {"nvidia.com/mig-1g.10gb": 1, "nvidia.com/roce": 1, "amd.com/gpu": 1}
    outcome = imported(service(model(resources={"limits": limits})))
    assert outcome.spec["acceleratorSelector"] == {"resourceName": "nvidia.com/mig-1g.10gb"}
    assert outcome.spec["resources"] == {"limits": {"nvidia.com/roce": 1}}
    assert unsaid(outcome, "amd.com/gpu") == []


@pytest.mark.parametrize(
    ("predictor", "name", "uri"),
    [
        ({"onnx": {"storageUri": "https://m.test/a.onnx?signed=1"}}, "onnx", "https://m.test/a.onnx?signed=1"),
        (model("vLLM", storageUri="oci+native://r.test/chat:1"), "tensorrt-llm", "oci://r.test/chat:1"),
        (model("tensorflow", protocolVersion="v2"), "triton", "s3://ml/bert"),
        (model("pytorch", runtime="kserve-tritonserver"), "triton", "s3://ml/bert"),
        (model(args=["--model-repository", "/mnt/models/v2"]), "triton", "s3://ml/bert/v2"),
        (model("huggingface", args=["--model_id=a/b", "--model_revision", "x/y"]), "tensorrt-llm", "hf://a/b@x%2Fy"),
        ({"triton": {}, "storageUris": [{"uri": "gs://a/b"}]}, "triton", "gs://a/b"),
        (
            {"huggingface": {}, "storageUris": [{"uri": "gs://a/c", "mountPath": "/mnt/lora"}, {"uri": "gs://a/b"}]},
            "tensorrt-llm",
            "gs://a/b",
        ),
        ({"triton": {"storage": {"path": "a/b", "parameters": {"bucket": "ml"}}}}, "triton", "s3://ml/a/b"),
        (
            {"containers": [{"image": "nvcr.io/tritonserver", "env": [{"name": "STORAGE_URI", "value": "gs://a/b"}]}]},
            "triton",
            "gs://a/b",
        ),
        (
            {
                "containers": [
                    {"name": "proxy"},
                    {
                        "command": ["vllm", "serve", "$(WHERE)"],
                        "env": [{"name": "WHERE", "value": "/data/chat"}],
                        "volumeMounts": [{"name": "disk", "mountPath": "/data", "subPath": "all"}],
                    },
                ],
                **CLAIM,
            },
            "tensorrt-llm",
            "pvc://weights/all/chat",
        ),
    ],
)
def test_each_storage_form_gives_the_files_that_the_server_read(predictor, name, uri):
    spec = imported(service(predictor)).spec
    assert spec["modelFormat"]["name"] == name
    assert spec["storageUri"] == uri


def test_a_storage_spec_is_completed_by_the_option_and_its_secret_is_not_taken_for_ours():
    predictor = {"triton": {"storage": {"key": "minio", "path": "a/b"}}}
    given = service(predictor, annotations={"serving.kserve.io/storageSecretName": "stores"})
    assert "entry minio of the Secret stores: give the model's address with --storage-uri" in imported(given).said
    outcome = imported(given, options=["--storage-uri=s3://ml/a/b"])
    assert "secretName" not in outcome.spec
    assert unsaid(outcome, "Set secretName") == []


def test_a_language_models_limits_are_imported_and_other_flags_are_spelt_as_given():
    flags = ("--max-model-len=32K", "--max_num_seqs", "64", "--dtype", "half", "--no-enable-prefix-caching")
    given = chat(*flags, "--model_name=old", "--api-key=sesame", resources={"limits": {"nvidia.com/gpu": "4"}})
    outcome = imported(given, options=["--name=new"])
    limits = {"maxSeqLen": 32768, "maxBatchSize": 64, "dtype": "float16", "tensorParallelism": 4}
    assert outcome.spec["protocol"] == "openai"
    assert outcome.spec["build"] == {"llm": limits}
    phrases = ("--no-enable-prefix-caching", "--api-key", "name old (--model_name)", "`model: new`", "new:8000/v1")
    assert unsaid(outcome, *phrases, "text generation was assumed") == []
    assert [words for words in ("sesame", "GPUs", "8192") if words in outcome.said] == []
    assert "assumed" not in imported(chat("--task=text_generation")).said
    assert unsaid(imported(chat("--max-model-len", "-1")), "--max-model-len", "above 8192 tokens") == []


def test_the_token_for_the_download_becomes_its_secret():
    variables = [from_secret("HF_TOKEN", "hub"), {"name": "VLLM_USE_V1", "value": "1"}, {"name": "TZ", "value": "UTC"}]
    outcome = imported(chat("--model_id=a/b", env=[*variables, {"name": "HF_HOME", "value": "/mnt/cache"}]))
    assert outcome.spec["secretName"] == "hub"
    assert outcome.spec["env"] == [{"name": "TZ", "value": "UTC"}]
    assert unsaid(outcome, "VLLM_USE_V1", "HF_HOME", "model.storageUri") == []


@pytest.mark.parametrize("variable", [from_secret("HF_TOKEN", "hub", "token"), {"name": "HF_TOKEN", "value": "hf_x"}])
def test_a_token_that_the_download_would_not_find_is_named_and_not_shown(variable):
    outcome = imported(chat("--model_id=a/b", env=[variable]))
    assert unsaid(outcome, "the key HF_TOKEN of the Secret in secretName") == []
    assert {"secretName", "env"} & outcome.spec.keys() == set()
    assert "hf_x" not in outcome.said


def test_the_secret_of_a_service_account_in_the_same_file_is_found():
    account = {"kind": "ServiceAccount", "metadata": {"name": "reader"}, "secrets": [{"name": "store"}]}
    assert imported(account, service(model() | PLACEMENT)).spec["secretName"] == "store"
    assert unsaid(imported(service(model() | PLACEMENT)), "the Secrets of the service account reader") == []


def test_an_llm_service_is_read_with_its_configs_and_its_shells_arguments():
    more = {"name": "VLLM_ADDITIONAL_ARGS", "value": "--max-model-len 4096\n--config '{\"a\": 1}'"}
    base = {"model": {"uri": "hf://a/b", "name": "a/b"}, "template": {"containers": [{"name": "main", "env": [more]}]}}
    template = {
        "containers": [{"name": "main", "args": ["--dtype bfloat16"], "resources": {"limits": {"nvidia.com/gpu": 2}}}],
        "initContainers": [{"name": "storage-initializer", "env": [from_secret("HF_TOKEN", "hub")]}],
    }
    spec = {"model": {}, "replicas": 0, "parallelism": {"tensor": 2}, "router": {}, "template": template}
    given = llm_service(**spec, baseRefs=[{"name": "base"}])
    assert "the input lacks the LLMInferenceServiceConfig base" in imported(given).said
    outcome = imported(given, kserve_object("LLMInferenceServiceConfig", base, name="base"))
    assert outcome.spec == {
        "modelFormat": {"name": "tensorrt-llm"},
        "storageUri": "hf://a/b",
        "replicas": 0,
        "secretName": "hub",
        "protocol": "openai",
        "build": {"llm": {"tensorParallelism": 2, "maxSeqLen": 4096, "dtype": "bfloat16"}},
    }
    assert unsaid(outcome, "spec.router", "--config", "the model name a/b") == []


def test_the_servers_arguments_are_found_in_a_script():
    script = "set -e\n# vllm serve old/model\nexec vllm serve a/b \\\n  -tp 2 --revision v1 # both\necho done"
    outcome = imported(
        llm_service(template={"containers": [{"name": "main", "command": ["sh", "-c"], "args": [script]}]})
    )
    assert outcome.spec["storageUri"] == "hf://a/b@v1"
    assert outcome.spec["build"] == {"llm": {"tensorParallelism": 2}}
    assert unsaid(outcome, "the script is not run", "spec.model.uri") == []


def test_kserves_templates_in_arguments_are_filled_in():
    assert "the model name" not in imported(chat("--model_name={{.Name}}")).said
    main_container = {"name": "main", "command": ["vllm", "serve", "{{ .Spec.Model.Name }}"]}
    given = llm_service(model={"name": "a/b"}, template={"containers": [main_container]})
    assert imported(given).spec["storageUri"] == "hf://a/b"


PARTS = [{"uri": f"s3://ml/{name}", "mountPath": f"/mnt/models/{name}"} for name in "ab"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (service({"sklearn": {"storageUri": "gs://a/b"}}), "InferenceService bert: the format sklearn is not served"),
        (service({"containers": [{}]}), "names no model"),
        (service({"triton": {}}), "--storage-uri"),
        (service({"triton": "gs://a/b"}), "spec.predictor.triton must be a mapping"),
        (service({"triton": {}, "storageUris": PARTS}), "put together from spec.predictor.storageUris[0]"),
        (service(model(storageUri="https://m.test/all/")), "A web server cannot list one"),
        (service(model(storageUri="s3://ml/all.tar.gz")), "an archive"),
        (service(model(storageUri="hdfs://ml/all")), "the scheme hdfs://"),
        (service(model(args=["--model-store=/a", "--model-store=/b"])), "several repositories"),
        (chat(storageUri="https://a.blob.core.windows.net/ml/chat"), "Azure"),
        (chat(storageUri="https://git.test/a/chat.git"), "git repository"),
        (chat("--model_id=gpt2"), "names no owner"),
        (chat("--task", "token_classification"), "--task token-classification"),
        (chat("--return-raw-logits"), "--return-raw-logits is for a model that generates no text"),
        (chat("--runner=pooling", name="vLLM"), "generates no text"),
        (chat("--task=text2text_generation"), "encoder-decoder"),
        (kserve_object("InferenceService", {"default": {"predictor": {"triton": {}}}}), "v1alpha2"),
        (service(model()) | {"apiVersion": "other.test/v1"}, "its API group is other.test"),
    ],
)
def test_what_would_not_work_is_refused_for_its_cause(given, words):
    outcome = imported(given)
    assert outcome.manifest is None, outcome.said
    assert words in outcome.said, outcome.said


def with_each_value_replaced(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        for other in (7, True, "text", [], [[7]], {"name": {}}, *with_each_value_replaced(node[key])):
            (changed := copy.copy(node))[key] = other
            yield changed


def test_a_value_of_the_wrong_type_anywhere_is_no_crash():
    container = {"name": "main", "env": [from_secret("HF_TOKEN", "hub")], "args": ["--tp=2"], "resources": GPU}
    container["volumeMounts"] = [{"name": "disk", "mountPath": "/data"}]
    predictor = model("vLLM", storage={"parameters": {"a": "b"}}, **container) | {"storageUris": PARTS[:1]}
    given = [
        service(predictor | CLAIM | PLACEMENT, labels={"a": "b"}, annotations={"serving.kserve.io/stop": "true"}),
        llm_service(template={"containers": [container], **CLAIM}, baseRefs=[{"name": "bert"}]),
    ]
    others = [kserve_object("LLMInferenceServiceConfig", {"template": {"containers": [{"name": "main"}]}})]
    refused = 0
    for documents in (changed for one in given for changed in with_each_value_replaced([one, *others])):
        try:
            for result in translate([one for one in documents if isinstance(one, dict)], None, None):
                check_document(result.manifest)
        except NotImportableError:
            refused += 1
    assert refused > 100
