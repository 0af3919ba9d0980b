"""Rewrites a checkpoint's JSON files for transformers 4, which TensorRT-LLM 1.2 reads them with.

TensorRT-LLM moved to transformers 5 during 1.3. That version reads the rewritten files too.
"""

import json
from pathlib import Path, PurePosixPath

from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.decoder.layer_types import hybrid_pattern
from enginefleet.engine.llm.checkpoint.families import ENGINE_FAMILIES, NEWER_ARCHITECTURES, PYTORCH_ARCHITECTURES
from enginefleet.engine.llm.checkpoint.files import Json
from enginefleet.engine.llm.checkpoint.rope import has_rope_by_layer_type, to_v4_rope
from enginefleet.engine.triton.repository import Repository

_PLAIN_TOKENIZER = "PreTrainedTokenizerFast"
_RENAMED = {"dtype": "torch_dtype", "_sliding_window_pattern": "sliding_window_pattern"}
_RENAMED_FOR_QWEN = {"num_local_experts": "num_experts"}


def _runtime_config(config: Json) -> Json:
    """Returns the configuration without `auto_map`, which the runtime would follow even for a built-in architecture."""
    return _without_auto_map(config if needs_transformers_5(config) else to_v4_config(config))


def needs_transformers_5(config: Json) -> bool:
    """Whether only a runtime with transformers 5 can load this model, so that its settings stay as they were saved."""
    architecture = str(next(iter(names), "")) if isinstance(names := config.get("architectures"), list) else ""
    if str(config.get("model_type")) in ENGINE_FAMILIES or architecture in PYTORCH_ARCHITECTURES:
        return False
    text = inner if isinstance(inner := config.get("text_config"), dict) else config
    return architecture in NEWER_ARCHITECTURES or has_rope_by_layer_type(text)


def _without_auto_map(config: Json) -> Json:
    kept = ((key, value) for key, value in config.items() if key != "auto_map")
    return {key: _without_auto_map(v) if key == "text_config" and isinstance(v, dict) else v for key, v in kept}


def to_v4_config(config: Json) -> Json:
    """Returns the configuration with its RoPE settings, layer pattern and key names as transformers 4 reads them."""
    converted = dict(to_v4_rope(config))
    if pattern := hybrid_pattern(config):
        converted |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    renamed = _RENAMED | (_RENAMED_FOR_QWEN if str(config.get("model_type")).startswith("qwen") else {})
    converted = {old: converted[new] for new, old in renamed.items() if new in converted} | converted
    if isinstance(text := converted.get("text_config"), dict):
        converted["text_config"] = to_v4_config(text)
    return converted


def _to_v4_tokenizer(settings: Json) -> Json:
    converted = {key: value for key, value in settings.items() if key != "auto_map"}
    if settings.get("auto_map") or settings.get("tokenizer_class") == "TokenizersBackend":
        converted["tokenizer_class"] = _PLAIN_TOKENIZER
    if isinstance(listed := converted.get("extra_special_tokens"), list):  # version 4 takes only a mapping there
        del converted["extra_special_tokens"]
        known = converted.get("additional_special_tokens") or []
        converted["additional_special_tokens"] = [*known, *(token for token in listed if token not in known)]
    return converted


def runtime_files(source: Path, names: dict[str, str]) -> Repository:
    """Returns the checkpoint's files as the runtime must find them: rewritten where needed, and otherwise linked.

    `names` maps each path in the result to a path in `source`.
    """
    texts = {name: text for name, original in names.items() if (text := _rewritten(source, original))}
    return Repository(texts=texts, source_files={name: file for name, file in names.items() if name not in texts})


def _rewritten(source: Path, name: str) -> str | None:
    """Returns the file's new text, or None if the runtime can read it as it is."""
    if not name.endswith(".json"):
        return None
    if (kind := PurePosixPath(name).name) in (files.CONFIG, files.TOKENIZER_CONFIG, *files.SETTINGS_FILES):
        saved = files.read_json(source, name)
        converted = _to_v4_tokenizer(saved) if kind == files.TOKENIZER_CONFIG else _runtime_config(saved)
        if converted != saved:
            return json.dumps(converted, indent=2)
    with (source / name).open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # transformers reads neither UTF-16 nor past a byte-order mark.
    return None if encoding == "utf-8" else (source / name).read_text(encoding=encoding)
