"""The rules of a spec that depend on its model format."""

import json
import re
from operator import attrgetter

from enginefleet.api.build import EngineOptions, TritonOptions, Validation
from enginefleet.api.llm import LlmOptions
from enginefleet.api.schema import Rule, Schema

_ONNX, _LLM = "onnx", "tensorrt-llm"
_ELSEWHERE = {
    _ONNX: "is only for ONNX; tensorrt-llm takes build.llm",
    _LLM: "is only for modelFormat.name: tensorrt-llm",
}


def _has_format(name: str) -> str:
    unless_absent = "!has(self.modelFormat) ||" if name == _ONNX else "has(self.modelFormat) &&"
    return f"({unless_absent} self.modelFormat.name == '{name}')"


def _uri_rule(name: str, pattern: str, message: str) -> Rule:
    """`pattern` must mean the same in RE2 and in Python."""
    return Rule(
        message,
        f"!{_has_format(name)} || self.storageUri.matches('{pattern}')",
        lambda spec: spec.model_format.name != name or bool(re.fullmatch(pattern, spec.storage_uri)),
        field="storageUri",
    )


def _only_for(name: str, path: str, attribute: str, default: object) -> Rule:
    """An option that another format would ignore must be left at its default."""
    parents = "!has(self.build) || " if path.startswith("build.") else ""
    return Rule(
        _ELSEWHERE[name],
        f"{_has_format(name)} || {parents}{_is_default(f'self.{path}', default)}",
        lambda spec: spec.model_format.name == name or attrgetter(attribute)(spec) == default,
        field=path,
    )


def _is_default(path: str, default: object) -> str:
    if default is None:
        return f"!has({path})"
    if isinstance(default, Schema):
        fields = type(default).model_fields.values()
        test = " && ".join(_is_default(f"{path}.{field.alias}", field.default) for field in fields)
    else:
        test = f"size({path}) == 0" if default == [] else f"{path} == {json.dumps(default)}"
    return f"(!has({path}) || {test})"


FORMAT_RULES = (
    _uri_rule(
        _ONNX,
        pattern="^(https?://[^/ ]+/.+|hf://[^/ ]+/[^/ ]+(/.*)?|oci://[^/ ].*|(s3|gs|pvc)://[^/ ]+/.+)$",
        message="must name a file as https://HOST/PATH, http://HOST/PATH, hf://OWNER/REPO/PATH,"
        " s3://BUCKET/KEY, gs://BUCKET/OBJECT, oci://REGISTRY/REPOSITORY:TAG or pvc://CLAIM/PATH",
    ),
    _uri_rule(
        _LLM,
        pattern="^((https?|s3|gs|oci|pvc)://[^/ ]+|hf://[^/ ]+/[^/ ]+)(/.*)?$",
        message="must name a checkpoint as hf://OWNER/REPO, or as a directory under https://, http://, s3://, gs://,"
        " oci:// or pvc://",
    ),
    _only_for(_LLM, "build.llm", "build.llm", LlmOptions()),
    _only_for(_ONNX, "triton", "triton", TritonOptions()),
    _only_for(_ONNX, "classOverrides", "class_overrides", []),
    _only_for(_ONNX, "validation", "validation", Validation()),
    *(
        _only_for(_ONNX, f"build.{field.alias}", f"build.{name}", field.default)
        for name, field in EngineOptions.model_fields.items()
        if name != "llm"
    ),
)
