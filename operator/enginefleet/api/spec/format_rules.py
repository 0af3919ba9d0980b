"""The validation rules of a spec that depend on its model format."""

import json
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from enginefleet.api.schema import Schema, ValidationRule
from enginefleet.api.spec.build import CALIBRATED, EngineOptions, TritonOptions, Validation
from enginefleet.api.spec.llm import LlmOptions

_ONNX, _REPOSITORY, _LLM = "onnx", "triton", "tensorrt-llm"
_GRAPHS = (_ONNX, _REPOSITORY)
_ONLY_FOR_MESSAGES: dict[tuple[str, ...], str] = {
    _GRAPHS: "is only for ONNX; tensorrt-llm takes build.llm and validation.prompts",
    (_ONNX,): "is only for ONNX; tensorrt-llm takes build.llm, and a repository's models have their config.pbtxt",
    (_REPOSITORY,): "is only for modelFormat.name: triton",
    (_LLM,): "is only for modelFormat.name: tensorrt-llm",
}


def _has_format(name: str) -> str:
    unless_absent = "!has(self.modelFormat) ||" if name == _ONNX else "has(self.modelFormat) &&"
    return f"({unless_absent} self.modelFormat.name == '{name}')"


def _uri_rule(name: str, pattern: str, message: str) -> ValidationRule:
    """Builds the rule for one format's `storageUri`. `pattern` must mean the same in RE2 and in Python."""
    return ValidationRule(
        message,
        f"!{_has_format(name)} || self.storageUri.matches('{pattern}')",
        lambda spec: spec.model_format.name != name or bool(re.fullmatch(pattern, spec.storage_uri)),
        field="storageUri",
    )


def _only_for(names: tuple[str, ...], path: str, attribute: str, default: object) -> ValidationRule:
    """Builds the rule that an option keeps its default in the formats that would ignore it."""
    parent, dot, _ = path.partition(".")
    allowed = " || ".join([*map(_has_format, names), *([f"!has(self.{parent})"] if dot else [])])
    return ValidationRule(
        _ONLY_FOR_MESSAGES[names],
        f"{allowed} || {_is_default(f'self.{path}', default)}",
        lambda spec: spec.model_format.name in names or attrgetter(attribute)(spec) == default,
        field=path,
    )


def _not_for_repository(field: str, message: str, cel: str, is_given: Callable[[Any], object]) -> ValidationRule:
    return ValidationRule(
        message,
        f"!{_has_format(_REPOSITORY)} || !({cel})",
        lambda spec: not (spec.model_format.name == _REPOSITORY and is_given(spec)),
        field,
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


_IS_CALIBRATED = (
    f"(has(self.build) && has(self.build.precision) && self.build.precision in {list(CALIBRATED)}"
    " || has(self.classOverrides)"
    f" && self.classOverrides.exists(o, has(o.precision) && o.precision in {list(CALIBRATED)}))"
)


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
    _uri_rule(
        _REPOSITORY,
        pattern="^((s3|gs|oci|pvc)://[^/ ]+|hf://[^/ ]+/[^/ ]+)(/.*)?$",
        message="must name a repository's directory under s3://, gs://, hf://, oci:// or pvc://."
        " A web server cannot list one",
    ),
    _only_for((_LLM,), "build.llm", "build.llm", LlmOptions()),
    _not_for_repository(
        "sha256", "is for one file: pin a repository with digest", "has(self.sha256)", lambda spec: spec.sha256
    ),
    _not_for_repository(
        "validation",
        "takes no samplesUri for a repository: give samples under models.<name>.validation",
        "has(self.validation) && has(self.validation.samplesUri)"
        " || has(self.models) && self.models.exists(m,"
        " has(self.models[m].validation) && has(self.models[m].validation.samplesUri))",
        lambda spec: any(
            v and v.samples_uri for v in [spec.validation, *(m.validation for m in (spec.models or {}).values())]
        ),
    ),
    _not_for_repository(
        "classOverrides",
        "can set only precision for a repository, whose models differ in their inputs",
        "has(self.classOverrides) && self.classOverrides.exists(o, has(o.profiles) || has(o.instanceCount))",
        lambda spec: any(override.profiles or override.instance_count for override in spec.class_overrides),
    ),
    _not_for_repository(
        "build",
        "takes the precisions int8, fp8 and auto only for modelFormat.name: onnx",
        _IS_CALIBRATED,
        lambda spec: spec.is_calibrated,
    ),
    ValidationRule(
        "needs real inputs in samplesUri: the precisions int8, fp8 and auto are calibrated and judged on them",
        f"!{_has_format(_ONNX)} || !{_IS_CALIBRATED} || has(self.validation)"
        " && (has(self.validation.samplesUri) && self.validation.samplesUri != ''"
        " || has(self.validation.samples) && size(self.validation.samples) > 0)",
        lambda spec: spec.model_format.name != _ONNX or not spec.is_calibrated or spec.validation.has_samples,
        field="validation",
    ),
    ValidationRule(
        "cannot be false with the precisions int8, fp8 and auto, which are judged against the float model",
        f"!{_IS_CALIBRATED} || !has(self.validation) || {_is_default('self.validation.compareOutputs', True)}",
        lambda spec: not spec.is_calibrated or spec.validation.compare_outputs,
        field="validation.compareOutputs",
    ),
    _only_for((_ONNX,), "tuning", "tuning", None),
    _only_for((_REPOSITORY,), "models", "models", None),
    _only_for((_ONNX,), "triton", "triton", TritonOptions()),
    _only_for(_GRAPHS, "classOverrides", "class_overrides", []),
    _only_for((_LLM,), "validation.prompts", "validation.prompts", None),
    ValidationRule(
        "openai is only for modelFormat.name: tensorrt-llm",
        f"{_has_format(_LLM)} || !has(self.protocol) || self.protocol != 'openai'",
        lambda spec: spec.model_format.name == _LLM or spec.protocol != "openai",
        field="protocol",
    ),
    ValidationRule(
        "is not for tensorrt-llm, whose KV cache takes most of the memory that is free at its start",
        f"!{_has_format(_LLM)} || !has(self.sharing) || !self.sharing.enabled",
        lambda spec: spec.model_format.name != _LLM or not spec.shares_gpus,
        field="sharing",
    ),
    *(
        _only_for(_GRAPHS, f"validation.{field.alias}", f"validation.{name}", field.default)
        for name, field in Validation.model_fields.items()
        if name != "prompts"
    ),
    *(
        _only_for(_GRAPHS, f"build.{field.alias}", f"build.{name}", field.default)
        for name, field in EngineOptions.model_fields.items()
        if name != "llm"
    ),
)
