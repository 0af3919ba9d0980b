"""Reads the predictor of an InferenceService."""

from enginefleet.api.schema import Json
from enginefleet.cli.kserve import advice
from enginefleet.cli.kserve.draft import ModelDraft, ModelServer
from enginefleet.cli.kserve.metadata import import_pod_metadata
from enginefleet.cli.kserve.section import NotImportableError, Section
from enginefleet.cli.kserve.storage import predictor_mounts
from enginefleet.cli.kserve.workload import KServeWorkload

_FORMATS = {
    **dict.fromkeys(("triton", "onnx", "tensorrt"), ModelServer.TRITON),
    "huggingface": ModelServer.HUGGING_FACE,
    "vllm": ModelServer.VLLM,
}
_FRAMEWORK_KEYS = (*_FORMATS, "sklearn", "xgboost", "lightgbm", "pytorch", "tensorflow", "paddle", "pmml")
_V2 = ("v2", "grpc-v2")


def read_predictor(draft: ModelDraft, spec: Section, service_name: str) -> KServeWorkload:
    if "default" in spec:
        raise NotImportableError("spec.default is KFServing's old v1alpha2 form. Move its predictor to spec.predictor")
    predictor = spec.child("predictor", advice.PREDICTOR)
    server, container = _server(predictor)
    import_pod_metadata(draft, predictor)
    _import_replicas(draft, predictor)
    if "workerSpec" in predictor:
        workers = predictor.take("workerSpec", dict) or {}
        if server is not ModelServer.TRITON and (gpus := workers.get("tensorParallelSize")):
            draft.llm["tensorParallelism"] = gpus
        draft.notes.append(f"{predictor.path}.workerSpec: {advice.ONE_NODE}")
    mounts = list(predictor_mounts(draft, predictor, container))
    return KServeWorkload(server, predictor, container, mounts, service_name, {".Name": service_name})


def _server(predictor: Section) -> tuple[ModelServer, Section]:
    """Returns the server that the predictor runs, and the section that describes its container."""
    keys = [key for key in ("model", *_FRAMEWORK_KEYS) if key in predictor]
    if len(keys) > 1:
        raise NotImportableError(f"{predictor.path} has both {keys[0]} and {keys[1]}, and may have only one")
    if not keys:
        for server in filter(None, map(_server_in, predictor.mappings("containers"))):
            return server, predictor.item("containers", _server_in, advice.CONTAINER)
        raise NotImportableError(
            f"{predictor.path} names no model, and no container of Triton, vLLM or the Hugging Face server"
        )
    model = predictor.child(keys[0], advice.MODEL)
    name = model.child("modelFormat", advice.MODEL_FORMAT).take("name", str) or keys[0]
    if speaks_v2 := model.peek("protocolVersion", str) in _V2:
        model.take("protocolVersion", str)
    runtime = f"{model.peek('runtime', str)} {model.peek('image', str)}"
    # Of KServe's own runtimes, only Triton takes TensorFlow with that protocol.
    on_triton = "triton" in runtime or (name == "tensorflow" and speaks_v2 and "runtime" not in model)
    found = ModelServer.TRITON if on_triton else ModelServer.VLLM if "vllm" in runtime else _FORMATS.get(name.lower())
    if name == "huggingface" and found is ModelServer.VLLM and "huggingface" in runtime:
        found = ModelServer.HUGGING_FACE
    if not found:
        raise NotImportableError(f"the format {name} is not served by Triton there. Export the model to ONNX")
    return found, model


def _server_in(container: Json) -> ModelServer | None:
    text = " ".join(str(container.get(key)) for key in ("image", "command", "args"))
    return next((server for server in ModelServer if server.value in text), None)


def _import_replicas(draft: ModelDraft, predictor: Section) -> None:
    fewest = predictor.take("minReplicas", int)
    draft.spec.setdefault("replicas", fewest or 1)
    if fewest == 0:
        draft.notes.append(f"{predictor.path}.minReplicas: 0. To give up idle GPUs, set sleepAfterSeconds")
    if predictor.peek("maxReplicas", int) == (fewest or 1):
        predictor.take("maxReplicas", int)
