"""Provides model configurations: published ones, and copies of the sizes of those that are gated or large."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from e2e.cluster.shell import cached
from enginefleet.api.spec.llm import Checkpoint, LlmOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.checkpoint.configuration import describe_config
from enginefleet.engine.llm.planning.limits import LlmLimits, resolve_limits


def published(repository: str) -> dict:
    def download(directory: Path) -> None:
        hf_hub_download(repository, "config.json", local_dir=directory)

    return json.loads((cached(f"config-{repository.partition('/')[2]}", "1", download) / "config.json").read_text())


SMOLLM, GPT2 = published("HuggingFaceTB/SmolLM2-135M-Instruct"), published("openai-community/gpt2")
LLAMA_8B = SMOLLM | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}
CLIP = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14}
LLAVA = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "torch_dtype": "float16",
    "text_config": {"model_type": "llama", "max_position_embeddings": 4096, "vocab_size": 32064},
    "vision_config": CLIP | {"hidden_size": 1024, "num_hidden_layers": 24},
}
VILA = {"model_type": "llava_llama", "architectures": ["LlavaLlamaModel"]}
_VILA_PARTS = {
    "llm/config.json": LLAMA_8B,
    "vision_tower/config.json": {"model_type": "siglip_vision_model", "image_size": 384, "patch_size": 14},
    "mm_projector/config.json": {"mm_projector_type": "mlp_downsample"},
}


def described(config: dict) -> Checkpoint:
    return describe_config((_VILA_PARTS | {"config.json": config}).__getitem__)


def limits(config: dict, **options) -> LlmLimits:
    return resolve_limits(described(config), LlmOptions(**options))


def refusal(function, *arguments, **options) -> tuple[Reason, str]:
    with pytest.raises(Failure) as raised:
        function(*arguments, **options)
    return raised.value.reason, raised.value.message


def write_json(path: Path, content: object) -> Path:
    path.write_text(json.dumps(content))
    return path
