"""The configurations of published models, as far as enginefleet reads them."""

import json
from pathlib import Path

import pytest

from enginefleet.api.llm import Checkpoint, LlmOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.configuration import read_facts
from enginefleet.engine.llm.limits import Limits, resolve_limits

SMOLLM = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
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
GPT2 = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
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


def facts(config: dict) -> Checkpoint:
    return read_facts((_VILA_PARTS | {"config.json": config}).__getitem__)


def limits(config: dict, **options) -> Limits:
    return resolve_limits(facts(config), LlmOptions(**options))


def refusal(function, *arguments, **options) -> tuple[Reason, str]:
    with pytest.raises(Failure) as raised:
        function(*arguments, **options)
    return raised.value.reason, raised.value.message


def write_json(path: Path, content: object) -> Path:
    path.write_text(json.dumps(content))
    return path
