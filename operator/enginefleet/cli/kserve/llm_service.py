"""Reads an LLMInferenceService, with the LLMInferenceServiceConfigs that it builds on."""

from collections.abc import Mapping
from typing import Any

from enginefleet.api.schema import Json
from enginefleet.cli.kserve import advice
from enginefleet.cli.kserve.draft import ModelDraft, ModelServer
from enginefleet.cli.kserve.metadata import import_pod_metadata
from enginefleet.cli.kserve.section import NotImportableError, Section
from enginefleet.cli.kserve.storage import Mount
from enginefleet.cli.kserve.workload import KServeWorkload


def read_llm_service(draft: ModelDraft, spec: Section, service_name: str) -> KServeWorkload:
    import_pod_metadata(draft, spec)
    scaling = spec.child("scaling", advice.SCALING)
    counts = (spec.take("replicas", int), scaling.take("minReplicas", int), 1)
    draft.spec.setdefault("replicas", next(count for count in counts if count is not None))
    if gpus := spec.child("parallelism", advice.PARALLELISM).take("tensor", int):
        draft.llm["tensorParallelism"] = gpus
    model, pod = spec.child("model", advice.LLM_MODEL), spec.child("template", advice.POD)
    mounts = [Mount(f"{model.path}.uri", uri)] if (uri := model.take("uri", str)) else []
    container = pod.item("containers", lambda item: item.get("name") == "main", advice.CONTAINER)
    name = model.take("name", str) or service_name
    placeholders = {
        ".Spec.Model.Name": name,
        ".ObjectMeta.Name": service_name,
        ".Spec.Parallelism.Tensor": f"{gpus or 1}",
    }
    return KServeWorkload(ModelServer.VLLM, pod, container, mounts, name, placeholders, through_shell=True)


def with_bases(draft: ModelDraft, content: object, configs: Mapping[str, object]) -> Json:
    """Merges the spec with its `baseRefs`. Later configs override earlier ones, and the spec overrides them all."""
    spec, absent = Section("spec", content), []
    merged: Json = {}
    for name in (str(reference.get("name")) for reference in spec.mappings("baseRefs")):
        if isinstance(config := configs.get(name), dict):
            merged = _merged(merged, config)
        else:
            absent.append(name)
    merged = dict(_merged(merged, content))
    merged.pop("baseRefs", None)
    if absent:
        fault = f"spec.baseRefs: the input lacks the LLMInferenceServiceConfig {', '.join(absent)}"
        if not (draft.given_uri or Section("spec", merged).child("model").peek("uri", str)):
            raise NotImportableError(f"{fault}, and nothing else names the model. Add that to the input")
        draft.notes.append(f"{fault}. Add that to the input, and its settings are read too")
    return merged


def _merged(base: Any, override: Any) -> Any:
    """Merges as a strategic merge patch does: containers, variables and volumes are matched by name."""
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: _merged(base.get(key), value) for key, value in override.items()}
    if (old := _by_name(base)) and (new := _by_name(override)):
        return list(_merged(old, new).values())
    return override


def _by_name(items: object) -> Json:
    if not isinstance(items, list):
        return {}
    named = {str(item["name"]): item for item in items if isinstance(item, dict) and "name" in item}
    return named if len(named) == len(items) else {}
