"""Runs two real releases of transformers: one saves current checkpoints, and TensorRT-LLM 1.2 reads with the other."""

import json
import sys
from functools import cache
from pathlib import Path

from e2e.cluster.shell import cached, digest, run

SAVING, READING = "5.27.1", "4.57.6"
_SAVE = """
import json, sys, transformers
for name, (kind, fields) in json.load(sys.stdin).items():
    config = transformers.AutoConfig.for_model(kind, dtype="bfloat16", **fields)
    family = type(config).__name__.removesuffix("Config").removesuffix("Text")
    config.architectures = [family + ("ForConditionalGeneration" if "text_config" in fields else "ForCausalLM")]
    config.save_pretrained(f"{sys.argv[1]}/{name}")
"""
_READ = """
import json, pathlib, sys, transformers
read = {path.name: transformers.AutoConfig.from_pretrained(path) for path in pathlib.Path(sys.argv[1]).iterdir()}
print(json.dumps({name: config.get_text_config().to_dict() for name, config in read.items()}, default=str))
"""


def python(version: str, script: str, *arguments: str | Path, given: str = "") -> str:
    def install(target: Path) -> None:
        run(
            sys.executable,
            "-m",
            "uv",
            "pip",
            "install",
            "--python",
            sys.executable,
            "--target",
            target,
            f"transformers=={version}",
            "jinja2",
        )

    site = cached(f"transformers-{version}", digest(sys.version), install)
    return run(
        sys.executable,
        "-S",
        "-c",
        script,
        *arguments,
        input=given,
        env={"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"},
    )


@cache
def saved_configurations() -> Path:
    """Returns a directory with each family's configuration. Unset values are the defaults of a published model."""
    asked = json.dumps(FAMILIES)
    return cached(
        "saved-configurations", digest(SAVING, _SAVE, asked), lambda to: python(SAVING, _SAVE, to, given=asked)
    )


def as_read(directory: Path, version: str = READING) -> dict[str, dict]:
    """Returns the language model's settings for each subdirectory, as this version of transformers reads them."""
    return json.loads(python(version, _READ, directory))


def _rope(kind: str = "default", **fields: object) -> dict:
    # A base that no family has as its default, so that a lost one shows.
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 123456.0, **fields}}


_ORIGINAL = {"original_max_position_embeddings": 4096}
_LAYERS = {"full_attention": _rope("linear", factor=8.0), "sliding_attention": _rope(rope_theta=777.0)}
_GEMMA = {"rope_parameters": {name: rope["rope_parameters"] for name, rope in _LAYERS.items()}}
_LONG = {"max_position_embeddings": 131072}
FAMILIES = {
    "llama": ("llama", _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL) | _LONG),
    "mistral": ("mistral", _rope()),
    "mixtral": ("mixtral", _rope()),
    "qwen2": ("qwen2", _rope()),
    "qwen3": ("qwen3", _rope("yarn", factor=8.0, **_ORIGINAL)),
    "qwen3_moe": ("qwen3_moe", _rope() | {"num_experts": 64}),
    "gemma3_text": ("gemma3_text", _GEMMA),
    "gemma3": ("gemma3", {"text_config": _GEMMA}),
    "phi3": ("phi3", _rope("longrope", short_factor=[1.0] * 48, long_factor=[2.0] * 48, **_ORIGINAL) | _LONG),
    "qwen2_5_vl": ("qwen2_5_vl", {"text_config": _rope(mrope_section=[16, 24, 24])}),
    "deepseek_v3": ("deepseek_v3", _rope()),
    "gpt_oss": ("gpt_oss", _rope("yarn", factor=32.0, truncate=False, **_ORIGINAL)),
}
