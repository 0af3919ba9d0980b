"""The rules of a spec that depend on its model format."""

import json
import re
from operator import attrgetter

from enginefleet.api.build import EngineOptions, TritonOptions, Validation
from enginefleet.api.llm import LlmOptions
from enginefleet.api.schema import Rule, Schema

_IS_LLM = "(has(self.modelFormat) && self.modelFormat.name == 'tensorrt-llm')"


def _uri_rule(*, llm: bool, pattern: str, message: str) -> Rule:
    """`pattern` must mean the same in RE2 and in Python."""
    return Rule(
        message,
        f"{'!' * llm}{_IS_LLM} || self.storageUri.matches('{pattern}')",
        lambda spec: spec.is_llm != llm or bool(re.fullmatch(pattern, spec.storage_uri)),
        field="storageUri",
    )


def _only_for(path: str, attribute: str, default: object, *, llm: bool) -> Rule:
    """An option that the other format would ignore must be left at its default."""
    parents = "!has(self.build) || " if path.startswith("build.") else ""
    return Rule(
        "is only for modelFormat.name: tensorrt-llm" if llm else "is only for ONNX; tensorrt-llm takes build.llm",
        f"{'!' * (not llm)}{_IS_LLM} || {parents}{_is_default(f'self.{path}', default)}",
        lambda spec: spec.is_llm == llm or attrgetter(attribute)(spec) == default,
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
        llm=False,
        pattern="^(https?://[^/ ]+/.+|hf://[^/ ]+/[^/ ]+/.+|(s3|gs|pvc)://[^/ ]+/.+)$",
        message="must name a file as https://HOST/PATH, http://HOST/PATH, hf://OWNER/REPO/PATH,"
        " s3://BUCKET/KEY, gs://BUCKET/OBJECT or pvc://CLAIM/PATH",
    ),
    _uri_rule(
        llm=True,
        pattern="^((https?|s3|gs|pvc)://[^/ ]+|hf://[^/ ]+/[^/ ]+)(/.*)?$",
        message="must name a checkpoint as hf://OWNER/REPO, or as a directory under https://, http://, s3://, gs://"
        " or pvc://",
    ),
    _only_for("build.llm", "build.llm", LlmOptions(), llm=True),
    _only_for("triton", "triton", TritonOptions(), llm=False),
    _only_for("validation", "validation", Validation(), llm=False),
    *(
        _only_for(f"build.{field.alias}", f"build.{name}", field.default, llm=False)
        for name, field in EngineOptions.model_fields.items()
        if name != "llm"
    ),
)
