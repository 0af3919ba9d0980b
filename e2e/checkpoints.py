"""Checkpoints for tests: a small real one, and generated ones that have a real one's layout and tiny layers."""

import json
import math
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from e2e.cluster.shell import cached

SMOLLM, FALLBACK = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"

_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_WORDS = ["<unk>", "<s>", "</s>", "a", ".", ",", ":", *(f"word{number}" for number in range(249))]
TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "float16",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "vocab_size": len(_WORDS),
}


@cache
def smollm() -> Path:
    """Its 9 heads split over 1 or 3 GPUs, not 2. Where the hub does not have it, this is distilgpt2."""
    try:
        return _download(SMOLLM)
    except (HfHubHTTPError, LocalEntryNotFoundError):
        return _download(FALLBACK)


def tiny_llama(directory: Path) -> Path:
    """It splits over 2 or 4 GPUs."""
    _write_part(directory, TINY_LLAMA, "model.embed_tokens.weight")
    _write_tokenizer(directory)
    return directory


def tiny_chat(directory: Path, **changes: object) -> Path:
    """As transformers 5 saves a chat model."""
    config = {key: value for key, value in TINY_LLAMA.items() if key != "torch_dtype"} | {"dtype": "float16"}
    rope = {"rope_parameters": {"rope_theta": 500000.0, "rope_type": "default"}}
    _write_json(tiny_llama(directory) / "config.json", config | rope | changes)
    settings = {"eos_token": "</s>", "extra_special_tokens": ["<s>"], "tokenizer_class": "TokenizersBackend"}
    _write_json(directory / "tokenizer_config.json", settings)
    (directory / "chat_template.jinja").write_text(
        "{% for m in messages %}word1 : {{ m.content }} . {% endfor %}word2 :"
    )
    return directory


def tiny_llava(directory: Path) -> Path:
    """Images of 336 pixels, each 576 visual tokens."""
    config = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": TINY_LLAMA,
        "vision_config": _vision("clip_vision_model", 336),
    }
    _write_part(directory, config, "language_model.model.embed_tokens.weight")
    _write_json(directory / "preprocessor_config.json", {"crop_size": {"height": 336, "width": 336}})
    _write_tokenizer(directory)
    return directory


def tiny_vila(directory: Path) -> Path:
    """Images of 384 pixels, each 196 visual tokens."""
    _write_json(directory / "config.json", {"model_type": "llava_llama", "architectures": ["LlavaLlamaModel"]})
    tiny_llama(directory / "llm")
    _write_part(directory / "vision_tower", _vision("siglip_vision_model", 384), "vision_model.embeddings.weight")
    _write_json(directory / "vision_tower/preprocessor_config.json", {"size": {"height": 384, "width": 384}})
    _write_part(directory / "mm_projector", {"mm_projector_type": "mlp_downsample"}, "layers.1.weight")
    return directory


def write_weights(path: Path, name: str, shape: tuple[int, ...]) -> None:
    """A safetensors file with one FP16 tensor of zeros."""
    size = 2 * math.prod(shape)
    header = json.dumps({name: {"dtype": "F16", "shape": shape, "data_offsets": [0, size]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))


def _download(repo: str) -> Path:
    def fill(directory: Path) -> None:
        for name in _FILES:
            hf_hub_download(repo, name, local_dir=directory)

    return cached(repo.partition("/")[2].lower(), "1", fill)


def _vision(model_type: str, pixels: int) -> dict:
    return {"model_type": model_type, "image_size": pixels, "patch_size": 14, "hidden_size": 16, "num_hidden_layers": 2}


def _write_part(directory: Path, config: dict, tensor: str) -> None:
    _write_json(directory / "config.json", config)
    write_weights(directory / "model.safetensors", tensor, (len(_WORDS), 32))


def _write_tokenizer(directory: Path) -> None:
    vocabulary = {word: number for number, word in enumerate(_WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    _write_json(directory / "tokenizer.json", tokenizer)
    _write_json(directory / "tokenizer_config.json", {"eos_token": "</s>"})


def _write_json(path: Path, content: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))
