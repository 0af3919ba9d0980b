"""Translates each service of a file, together with the related objects in that file."""

import copy
from collections.abc import Iterator, Sequence

from enginefleet.api.names import short_name
from enginefleet.api.protocols import HTTP_PORT, PORTS
from enginefleet.api.schema import Json
from enginefleet.cli.kserve import advice
from enginefleet.cli.kserve.draft import ImportedModel, ModelDraft, manifest_of
from enginefleet.cli.kserve.inference_service import read_predictor
from enginefleet.cli.kserve.llm_service import read_llm_service, with_bases
from enginefleet.cli.kserve.metadata import import_metadata
from enginefleet.cli.kserve.section import NotImportableError, Section
from enginefleet.cli.kserve.workload import import_workload

_SERVICE, _LLM_SERVICE = "InferenceService", "LLMInferenceService"
_GROUPS = ("serving.kserve.io", "serving.kubeflow.org")
_LLM_KEYS_FOR_PODS = ("k8s.v1.cni.cncf.io", "kueue.x-k8s.io")
_OTHER_KINDS = {
    **dict.fromkeys(("ServingRuntime", "ClusterServingRuntime"), f"its settings are not read. {advice.RUNTIME}"),
    "TrainedModel": "put the model in the repository at storageUri",
    "InferenceGraph": "connect the models of one repository in an ensemble",
}


def translate(documents: Sequence[Json], storage_uri: str | None, name: str | None) -> list[ImportedModel]:
    if not (services := [document for document in documents if document.get("kind") in (_SERVICE, _LLM_SERVICE)]):
        raise NotImportableError(f"there is no {_SERVICE} or {_LLM_SERVICE} here")
    others = [document for document in documents if document.get("kind") not in (_SERVICE, _LLM_SERVICE)]
    found = []
    for service in services:
        try:
            found.append(_translate(copy.deepcopy(service), others, ModelDraft(name or _name(service), storage_uri)))
        except NotImportableError as error:
            raise NotImportableError(f"{service['kind']} {_name(service)}: {error}") from error
    for other in others:
        if instead := _OTHER_KINDS.get(kind := str(other.get("kind"))):
            found[0].not_imported.append(f"the {kind} {_name(other)}: {instead}")
    return found


def _translate(service: Json, others: Sequence[Json], draft: ModelDraft) -> ImportedModel:
    if (group := str(service.get("apiVersion", _GROUPS[0])).partition("/")[0]) not in _GROUPS:
        raise NotImportableError(f"its API group is {group}, and KServe's is {_GROUPS[0]}")
    given, content = Section("metadata", service.get("metadata", {})), service.get("spec", {})
    if service["kind"] == _LLM_SERVICE:
        metadata = import_metadata(draft, given, _LLM_KEYS_FOR_PODS)
        configs = _related_objects(service, others, "LLMInferenceServiceConfig")
        bases = {name: copy.deepcopy(config.get("spec", {})) for name, config in configs.items()}
        spec = Section("spec", with_bases(draft, content, bases), advice.LLM_SERVICE)
        workload = read_llm_service(draft, spec, _name(service))
    else:
        metadata = import_metadata(draft, given, ("",))
        spec = Section("spec", content, advice.SERVICE)
        workload = read_predictor(draft, spec, _name(service))
    import_workload(draft, workload)
    _import_account_secret(draft, _related_objects(service, others, "ServiceAccount"))
    notes = [*draft.notes, *spec.left(), *_client_notes(draft)]
    return ImportedModel(manifest_of(metadata, draft.spec), list(dict.fromkeys(notes)))


def _import_account_secret(draft: ModelDraft, accounts: dict[str, Json]) -> None:
    """Takes `secretName` from the service account. KServe downloads with all its Secrets, even for `default`."""
    if "secretName" in draft.spec or draft.spec["storageUri"].startswith(("pvc://", "oci://")):
        return
    name = draft.spec.get("serviceAccountName", "default")
    secrets = Section(f"ServiceAccount {name}", accounts.get(name, {})).mappings("secrets")
    if len(secrets) == 1 and "name" in secrets[0]:
        draft.spec["secretName"] = secrets[0]["name"]
    elif secrets or name not in accounts:
        draft.notes.append(f"the Secrets of the service account {name}: if the download needs one, set secretName")


def _client_notes(draft: ModelDraft) -> Iterator[str]:
    address = f"http://{short_name(draft.name)}:{HTTP_PORT}"
    if draft.spec.get("protocol") == "openai":
        yield f"its address: OpenAI's base URL is now {address}/v1"
    else:
        yield f"its address: clients now call {address}, or port {PORTS['grpc']} for gRPC"
    yield "callers in other namespaces, a gateway among them: name them in access.from"


def _related_objects(service: Json, others: Sequence[Json], kind: str) -> dict[str, Json]:
    """Returns the objects of a kind by name. A config in the service's namespace overrides one in KServe's."""
    namespace = _metadata(service).get("namespace")
    found = [other for other in others if other.get("kind") == kind]
    near = [other for other in found if _metadata(other).get("namespace") in (None, namespace)]
    far = [other for other in found if kind != "ServiceAccount" and other not in near]
    return {_name(other): other for other in (*far, *near)}


def _metadata(document: Json) -> Json:
    return metadata if isinstance(metadata := document.get("metadata"), dict) else {}


def _name(document: Json) -> str:
    return str(_metadata(document).get("name", ""))
