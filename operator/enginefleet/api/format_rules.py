"""The rules of a spec that depend on its model format."""

import re

from enginefleet.api.build import EngineOptions
from enginefleet.api.llm import LlmOptions
from enginefleet.api.schema import Rule

_IS_LLM = "(has(self.modelFormat) && self.modelFormat.name == 'tensorrt-llm')"


def _uri_rule(*, llm: bool, pattern: str, message: str) -> Rule:
    """`pattern` must mean the same in RE2 and in Python."""
    return Rule(
        message,
        f"{'!' * llm}{_IS_LLM} || self.storageUri.matches('{pattern}')",
        lambda spec: spec.is_llm != llm or bool(re.fullmatch(pattern, spec.storage_uri)),
        field="storageUri",
    )


def _onnx_only(option: str) -> Rule:
    is_empty = f" || size(self.build.{option}) == 0" if option == "profiles" else ""
    return Rule(
        "is only for ONNX; the limits of tensorrt-llm go under build.llm",
        f"!{_IS_LLM} || !has(self.build) || !has(self.build.{option}){is_empty}",
        lambda spec: not spec.is_llm or option not in spec.build.without_defaults(),
        field=f"build.{option}",
    )


def _llm_only() -> Rule:
    untouched = " && ".join(
        f"!has(self.build.llm.{field.alias})"
        if field.default is None
        else f"self.build.llm.{field.alias} == {field.default}"
        for field in LlmOptions.model_fields.values()
    )
    return Rule(
        "is only for modelFormat.name: tensorrt-llm",
        f"{_IS_LLM} || !has(self.build) || !has(self.build.llm) || ({untouched})",
        lambda spec: spec.is_llm or not spec.build.llm.without_defaults(),
        field="build.llm",
    )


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
    _llm_only(),
    *(_onnx_only(str(field.alias)) for name, field in EngineOptions.model_fields.items() if name != "llm"),
)
