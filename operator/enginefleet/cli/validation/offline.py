"""Checks an InferenceModel without a cluster: against its CRD, and for common mistakes in its pod settings."""

import difflib
import json
from collections.abc import Sequence
from functools import cache
from itertools import islice

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from enginefleet.api.crd.bounds import out_of_bounds
from enginefleet.api.crd.definitions import openapi_schema
from enginefleet.api.model import InferenceModel, ModelSpec
from enginefleet.api.names import API_VERSION, GROUP
from enginefleet.api.schema import Json, RuleError
from enginefleet.cli.validation.common_mistakes import metadata_faults, pod_faults
from enginefleet.cli.validation.problem import ManifestProblem, invalid_spec
from enginefleet.diagnosis import Failure

# pydantic reports a value that fits neither side of `int | str` twice, each time with the side added to its path.
_QUANTITY_ALTERNATIVES = (("int_type", "int"), ("string_type", "str"))
_MOST_FAULTS = 100  # describing one takes a search for a likely spelling


def looks_like_inference_model(document: Json) -> bool:
    """Whether the document is meant as one of our InferenceModels, even if its header is misspelt."""
    kind, group = str(document.get("kind")), str(document.get("apiVersion")).partition("/")[0]
    # Other projects have an InferenceModel too, so the group decides, typing errors and all.
    near = difflib.get_close_matches(group, [GROUP], cutoff=0.75) or (kind == "InferenceModel" and "." not in group)
    return bool(near or "kind" not in document) and kind != "GpuNode"


def check_document(document: Json) -> tuple[ModelSpec | None, list[ManifestProblem]]:
    """Returns the document's spec, or None if it cannot be parsed, and all its problems."""
    faults = [
        (field, f"must be {wanted}, not {document[field]!r}" if field in document else f"is required: {wanted}")
        for field, wanted in (("apiVersion", API_VERSION), ("kind", "InferenceModel"))
        if document.get(field) != wanted
    ]
    unknown = [key for key in document if key not in ("apiVersion", "kind", "metadata", "spec", "status")]
    faults += [(key, _unknown_field([key])) for key in unknown[:_MOST_FAULTS]]
    faults += islice(metadata_faults(document.get("metadata")), _MOST_FAULTS)
    spec = None
    try:
        text = json.dumps(document.get("spec", {}), default=str)
        spec = ModelSpec.model_validate_json(text, strict=True, extra="forbid", by_name=False)
        faults += out_of_bounds(json.loads(text), _schema()["properties"]["spec"], "spec")
        # Of two messages for one field the last is shown, and the CRD's is the one that kubectl would show.
        faults = [*pod_faults(spec), *faults]
    except ValidationError as error:
        faults += [_field_and_message(fault) for fault in error.errors(include_url=False)[:_MOST_FAULTS]]
    if len(faults) >= _MOST_FAULTS:
        faults[_MOST_FAULTS:] = [("", f"of its problems, only the first {_MOST_FAULTS} are listed")]
    problems = [invalid_spec(field, message) for field, message in dict(faults).items()]
    return spec, problems + (_size_problems(spec) if spec else [])


@cache
def _schema() -> Json:
    return openapi_schema(InferenceModel)


def _size_problems(spec: ModelSpec) -> list[ManifestProblem]:
    try:
        spec.check_size()
    except Failure as failure:
        return [ManifestProblem(failure.reason.value, "spec", failure.message)]
    return []


def _field_and_message(fault: ErrorDetails) -> tuple[str, str]:
    """Rewords one of pydantic's errors."""
    path: list[int | str] = ["spec", *fault["loc"]]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RuleError):
        path, message = path + ([cause.rule.field] if cause.rule.field else []), cause.rule.message
    elif fault["type"] == "extra_forbidden":
        message = _unknown_field(path)
    elif (fault["type"], path[-1]) in _QUANTITY_ALTERNATIVES:
        path, message = path[:-1], 'must be a whole number, or text such as "0.5" or "500m"'
    elif fault["type"] == "missing":
        message = "is required"
    elif fault["type"] == "string_type" and isinstance(fault["input"], int | float):
        message = "must be text: put it in quotes"
    else:
        message = f"{fault['msg'].replace('Input should', 'must', 1)}, not {json.dumps(fault['input'])[:60]}"
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:], message


def _unknown_field(path: Sequence[int | str]) -> str:
    """Returns the message for an unknown field. It suggests a similar sibling, or the same name elsewhere."""
    root = node = _schema()
    for step in path[:-1]:
        node = node.get("properties", {}).get(step) or node.get("items") or node.get("additionalProperties") or {}
    typed = str(path[-1]).lower().replace("_", "")
    siblings = {name.lower(): name for name in node.get("properties", {})}
    spec = root["properties"]["spec"]["properties"]
    elsewhere = {name.lower(): f"spec.{name}" for name in spec}
    elsewhere |= {name.lower(): f"spec.{part}.{name}" for part in spec for name in spec[part].get("properties", {})}
    close = difflib.get_close_matches(typed, siblings, 1, cutoff=0.7)
    guess = siblings.get(typed) or elsewhere.get(typed) or (siblings[close[0]] if close else None)
    return (
        f"unknown field; did you mean {guess}?"
        if guess
        else f"unknown field; known here: {', '.join(siblings.values())}"
    )
