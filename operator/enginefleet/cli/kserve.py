"""Translate a KServe InferenceService. What is not taken out of it is what cannot be carried over. Pure."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from enginefleet.api.names import API_VERSION, DEFAULT_GPU_RESOURCE
from enginefleet.api.pod import PodSettings
from enginefleet.api.schema import Json

_SECRET_ANNOTATION = "serving.kserve.io/storageSecretName"
_NOT_OURS = ("kserve.io/", "knative.dev/", "kubeflow.org/", "kubectl.kubernetes.io/", "istio.io/", "prometheus.io/")
_FORMATS = {"triton": "triton", "onnx": "triton", "tensorrt": "triton", "huggingface": "tensorrt-llm"}
_OLDER_FIELDS = (*_FORMATS, "sklearn", "xgboost", "lightgbm", "pytorch", "tensorflow", "paddle", "pmml")
_OF_THE_CONTAINER = ("resources", "env")
_LLM_FLAGS = {"max_model_len": "maxSeqLen", "max_num_seqs": "maxBatchSize", "tensor_parallel_size": "tensorParallelism"}
_INSTEAD = {
    "spec.predictor.maxReplicas": "point a HorizontalPodAutoscaler at the InferenceModel",
    "spec.predictor.canaryTrafficPercent": "set the field of that name with the model's next change",
    "spec.transformer": "make it a Python model of the repository, and join the two in an ensemble",
    "spec.predictor.model.runtime": "`runtime` names one of the chart's runtimes",
    "spec.predictor.model.runtimeVersion": "`runtime` names one of the chart's runtimes",
    "spec.predictor.model.image": "`runtime` names one of the chart's runtimes",
}


class NotImportableError(Exception):
    pass


@dataclass(frozen=True)
class Imported:
    manifest: Json
    left_behind: list[str]


def is_inference_service(document: Json) -> bool:
    return document.get("kind") == "InferenceService"


def manifest_of(metadata: Json, spec: Json) -> Json:
    return {"apiVersion": API_VERSION, "kind": "InferenceModel", "metadata": metadata, "spec": spec}


def translate(service: Json, storage_uri: str | None = None) -> Imported:
    rest, given = copy.deepcopy(_mapping(service, "spec")), _mapping(service, "metadata")
    predictor = _mapping(rest, "predictor")
    field = next((name for name in ("model", *_OLDER_FIELDS) if name in predictor), None)
    if not field:
        raise NotImportableError("spec.predictor names no model, and containers of one's own cannot be carried over")
    model = predictor[field] = _mapping(predictor, field)
    flags = _flags(model.pop("args", None) or [])
    spec = _source(field, model, flags, storage_uri)
    notes = list(_replicas(predictor, spec))
    notes += _pod_settings(predictor, model, spec)
    if spec["modelFormat"]["name"] == "tensorrt-llm":
        spec["protocol"] = "openai"
        notes.append("its runtime: set `runtime` to one of the chart's that has a tensorrtLlmVersion")
        limits = {
            ours: int(flags.pop(theirs)) for theirs, ours in _LLM_FLAGS.items() if flags.get(theirs, "").isdecimal()
        }
        spec |= {"build": {"llm": limits}} if limits else {}
    annotations = dict(_mapping(given, "annotations"))
    if secret := annotations.pop(_SECRET_ANNOTATION, None):
        spec["secretName"] = secret
    elif "serviceAccountName" in spec and not spec["storageUri"].startswith("pvc://"):
        notes.append("the Secrets that the service account lists: if the download needs one, name it in secretName")

    metadata = {key: given[key] for key in ("name", "namespace", "labels") if given.get(key)}
    kept = {key: value for key, value in annotations.items() if not any(word in key for word in _NOT_OURS)}
    notes += [f"the annotation {key}" for key in annotations if key not in kept and "last-applied" not in key]
    notes += [f"the argument --{flag}" for flag in flags]
    for ignored in ("name", "protocolVersion") if model.get("protocolVersion") != "v1" else ("name",):
        model.pop(ignored, None)
    notes += _remaining(rest, "spec", field)
    notes.append("callers in other namespaces, a gateway among them: name them in access.from")
    return Imported(manifest_of(metadata | ({"annotations": kept} if kept else {}), spec), notes)


def _mapping(parent: Json, key: str) -> Json:
    if not isinstance(found := parent.get(key) or {}, dict):
        raise NotImportableError(f"{key} must be a mapping")
    return found


def _flags(arguments: list[Any]) -> dict[str, str]:
    words = [word for argument in arguments for word in str(argument).split("=", 1)]
    pairs = zip(words, [*words[1:], "--"], strict=False)
    return {a[2:].replace("-", "_"): "" if b.startswith("--") else b for a, b in pairs if a.startswith("--")}


def _source(field: str, model: Json, flags: dict[str, str], storage_uri: str | None) -> Json:
    theirs = str(_mapping(model, "modelFormat").get("name", field)).lower()
    model.pop("modelFormat", None)
    ours = _FORMATS.get(theirs) or ("triton" if "triton" in str(model.get("runtime")) else None)
    if not ours:
        raise NotImportableError(f"the format {theirs} is not served by Triton there. Export the model to ONNX")
    if ours == "tensorrt-llm" and flags.get("task", "text_generation") not in ("text_generation", "generate"):
        raise NotImportableError(f"the task {flags['task']} generates no text. Export the model to ONNX")
    revision, hub_id = flags.pop("model_revision", ""), flags.pop("model_id", "")
    on_hub = hub_id and f"hf://{hub_id}{f'@{revision}' * bool(revision)}"
    stated = model.pop("storageUri", None)
    if not (uri := str(storage_uri or stated or on_hub)):
        raise NotImportableError("it has no storageUri: give the model's address with --storage-uri")
    is_file = uri.partition("?")[0].endswith(".onnx")
    return {"modelFormat": {"name": "onnx" if is_file else ours}, "storageUri": uri}


def _replicas(predictor: Json, spec: Json) -> Iterator[str]:
    spec["replicas"] = (fewest := predictor.pop("minReplicas", 1)) or 1
    if fewest == 0:
        yield "spec.predictor.minReplicas: 0. To give up idle GPUs, set sleepAfterSeconds"
    if predictor.get("maxReplicas") == spec["replicas"]:
        del predictor["maxReplicas"]


def _pod_settings(predictor: Json, model: Json, spec: Json) -> list[str]:
    renamed = {"podLabels": "labels", "podAnnotations": "annotations"}
    for name in (str(field.alias) for field in PodSettings.model_fields.values()):
        if value := (model if name in _OF_THE_CONTAINER else predictor).pop(renamed.get(name, name), None):
            spec[name] = value
    gpus: Json = {}
    for side in ("requests", "limits"):
        amounts = _mapping(_mapping(spec, "resources"), side)
        gpus |= {name: amounts.pop(name) for name in list(amounts) if name.startswith("nvidia.com/")}
        amounts |= {name: str(amount) for name, amount in amounts.items() if isinstance(amount, float)}
    if resources := {side: amounts for side, amounts in spec.pop("resources", {}).items() if amounts}:
        spec["resources"] = resources
    for name in gpus.keys() - {DEFAULT_GPU_RESOURCE}:
        spec["acceleratorSelector"] = {"resourceName": name}
    if not gpus:
        return ["its running without a GPU: each pod now gets one"]
    several = [f"{name}: {count}" for name, count in gpus.items() if str(count) != "1"]
    return [f"{asked}. A pod gets one GPU, or build.llm.tensorParallelism of them" for asked in several]


def _remaining(rest: Json, path: str, field: str) -> Iterator[str]:
    for key, value in rest.items():
        here = f"{path}.{key}"
        if here in ("spec.predictor", f"spec.predictor.{field}"):
            yield from _remaining(value, here, field)
        elif value not in (None, {}, [], ""):
            instead = _INSTEAD.get(here.replace(f".predictor.{field}.", ".predictor.model."))
            yield f"{here}: {instead}" if instead else here
