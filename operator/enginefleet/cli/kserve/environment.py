"""Imports environment variables. `env` reaches only the server, and a download reads its settings from a Secret."""

import re
from collections.abc import Sequence

from enginefleet.api.schema import Json
from enginefleet.cli.kserve import advice
from enginefleet.cli.kserve.draft import ModelDraft

_PROXIES = "(?i:https?_proxy|no_proxy)"
_OF_DOWNLOADS = {
    "hf": f"HF_TOKEN|HF_HUB_TOKEN|HUGGING_?FACE_HUB_TOKEN|HF_ENDPOINT|{_PROXIES}",
    "s3": f"AWS_.*|S3_.*|awsAnonymousCredential|{_PROXIES}",
    "gs": f"GOOGLE_APPLICATION_CREDENTIALS|{_PROXIES}",
}
_ADVICE = {
    "(VLLM|LMCACHE|KSERVE|RAY)_.*": "it is for a server that no longer runs",
    "STORAGE_(ALLOW|IGNORE)_PATTERNS": "the format decides which files are fetched",
    "(CUDA|NVIDIA)_VISIBLE_DEVICES": advice.GPUS,
}


def literal_values(variables: Sequence[Json]) -> dict[str, str]:
    return {str(variable.get("name")): str(variable["value"]) for variable in variables if "value" in variable}


def import_download_variables(draft: ModelDraft, variables: Sequence[Json]) -> list[Json]:
    """Imports the variables with which a container downloaded the model, and returns the others."""
    names = _OF_DOWNLOADS.get(draft.spec["storageUri"].partition("://")[0], _PROXIES)
    others = []
    for variable in variables:
        if not re.fullmatch(names, name := str(variable.get("name"))):
            others.append(variable)
            continue
        key = "HF_TOKEN" if name.endswith("HUB_TOKEN") else name
        reference = _source(variable, "secretKeyRef")
        secret = reference.get("name") if reference.get("key") == key else None
        # secretName would make a pod wait for a Secret that may be absent.
        if not secret or reference.get("optional") or draft.spec.setdefault("secretName", secret) != secret:
            draft.notes.append(f"the variable {name}: the download reads the key {key} of the Secret in secretName")
    return others


def import_variables(draft: ModelDraft, variables: Sequence[Json]) -> None:
    for variable in variables:
        name = str(variable.get("name"))
        why_not = next((sentence for names, sentence in _ADVICE.items() if re.fullmatch(names, name)), None)
        if str(variable.get("value")).startswith("/"):
            why_not = why_not or "it names a path in the old container"
        if why_not:
            draft.notes.append(f"the variable {name}: {why_not}")
        else:
            # The operator's container has another name.
            _source(variable, "resourceFieldRef").pop("containerName", None)
            draft.spec.setdefault("env", []).append(variable)


def _source(variable: Json, kind: str) -> Json:
    source = variable.get("valueFrom")
    return found if isinstance(source, dict) and isinstance(found := source.get(kind), dict) else {}
