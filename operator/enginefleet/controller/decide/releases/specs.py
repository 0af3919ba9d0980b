"""Takes the fields that make a release out of a spec, and puts an earlier release's back in."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from enginefleet.api.model import InferenceModel, ModelSpec
from enginefleet.api.schema import Json
from enginefleet.api.spec.build import EngineOptions
from enginefleet.api.spec.pod import PodSettings
from enginefleet.controller.decide.source.origins import has_rollback_digest

SOURCE_FIELDS = ("storageUri", "sha256", "digest", "secretName")
"""These say where the files are, so they can differ between two specs of one release."""

RELEASE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("storage_uri", "sha256", "digest", "secret_name", "model_format", "protocol"), True),
    **dict.fromkeys(("runtime", "fallback_runtimes", "validation", "triton", "models", "class_overrides"), True),
    **dict.fromkeys(("accelerator_selector", "sharing", "tracing", "tuning", *PodSettings.model_fields), True),
    "build": set(EngineOptions.model_fields),
    "rollout": {"drain_seconds"},
}
_PARTLY_RESTORED = ("build", "rollout")


def release_fields(model: InferenceModel) -> Json:
    """Returns the fields as the user wrote them, less any credentials in the URI and the digest of a rollback."""
    spec = model.spec.replace(storage_uri=without_credentials(model.spec.storage_uri))
    spec = spec.replace(digest=None) if has_rollback_digest(model) else spec
    fields = spec.model_dump(mode="json", by_alias=True, include=RELEASE_FIELDS, exclude_defaults=True)
    return {name: value for name, value in fields.items() if value or name not in _PARTLY_RESTORED}


def with_release_fields(spec: ModelSpec, fields: Json) -> ModelSpec:
    """Returns the spec with an earlier release's fields. A URI that differs only by its credentials stays."""
    others = spec.model_dump(mode="json", by_alias=True, exclude=RELEASE_FIELDS, exclude_defaults=True)
    both = {name: others.get(name, {}) | fields.get(name, {}) for name in _PARTLY_RESTORED}
    uri = {"storageUri": spec.storage_uri} if without_credentials(spec.storage_uri) == fields["storageUri"] else {}
    return ModelSpec.model_validate(others | fields | both | uri)


def without_credentials(uri: str) -> str:
    """Drops a web address's password and query, which would otherwise outlast their place in the spec."""
    if not uri.startswith(("http://", "https://")):
        return uri
    try:
        parts = urlsplit(uri)
    except ValueError:
        return uri.partition("//")[0] + "//"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def differences(before: Json, after: Json, path: str = "") -> Iterator[tuple[str, object, object]]:
    """Yields each field that differs, as a dotted path, with both values. An absent value is None."""
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name), after.get(name)
        if (old or new) and isinstance(old or {}, dict) and isinstance(new or {}, dict):
            yield from differences(old or {}, new or {}, f"{path}{name}.")
        elif old != new:
            yield path + name, old, new
