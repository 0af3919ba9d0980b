"""Checkpoints for tests: a small real one, and generated ones that have a real one's layout and tiny layers."""

import json
import math
import shutil
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from e2e.cluster.shell import cached

SMOLLM, FALLBACK = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"

_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_ONLY_READ = ["<unk>", "<s>", "</s>", "a", ".", ",", ":", "the", "The", "of", "and", "from", "with", "crates", "Day"]
_WORDS = [*_ONLY_READ, *(f"word{number}" for number in range(256 - len(_ONLY_READ)))]
_SMOLLM_SPECIAL_AND_BYTES = 300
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


def narrow_smollm(directory: Path) -> Path:
    """SmolLM2's tokenizer and chat template, over layers that a CPU computes as fast as a GPU would the real ones.

    Its rope base is saved as transformers 5 does it.
    """
    shutil.copytree(smollm(), directory, ignore=shutil.ignore_patterns("*.safetensors", ".*"), dirs_exist_ok=True)
    shape = {"hidden_size": 36, "head_dim": 8, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = TINY_LLAMA | shape | {"torch_dtype": "bfloat16", "max_position_embeddings": 8192}
    config["vocab_size"] = json.loads((directory / "config.json").read_text())["vocab_size"]
    _write_json(directory / "config.json", config | {"rope_parameters": {"rope_theta": 1e5, "rope_type": "default"}})
    write_tensors(directory / "model.safetensors", llama_tensors(config, _SMOLLM_SPECIAL_AND_BYTES))
    return directory


def tiny_llama(directory: Path) -> Path:
    """It splits over 2 or 4 GPUs, and answers with the words `word0` to `word240` for as long as it may."""
    _write_json(directory / "config.json", TINY_LLAMA)
    write_tensors(directory / "model.safetensors", llama_tensors(TINY_LLAMA))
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
    _write_json(directory / "config.json", config)
    tensors = {f"language_model.{name}": values for name, values in llama_tensors(TINY_LLAMA).items()}
    write_tensors(directory / "model.safetensors", tensors)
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
    write_tensors(path, {name: np.zeros(shape)})


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """As safetensors, in FP16."""
    entries, data = {}, b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + 2 * values.size]
        entries[name] = {"dtype": "F16", "shape": values.shape, "data_offsets": offsets}
        data += values.astype("<f2").tobytes()
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def llama_tensors(config: dict, never_chosen: int = len(_ONLY_READ)) -> dict[str, np.ndarray]:
    """Seeded, and scaled so that attention picks a few tokens and logits spread as a trained model's do."""
    seeded, width, inner = np.random.default_rng(0), config["hidden_size"], config["intermediate_size"]
    head_size = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = head_size * config["num_attention_heads"], head_size * config["num_key_value_heads"]

    def matrix(rows: int, columns: int, gain: float = 1) -> np.ndarray:
        return seeded.standard_normal((rows, columns)) * gain / math.sqrt(columns)

    tensors = {
        "model.embed_tokens": matrix(config["vocab_size"], width, math.sqrt(width)),
        "model.norm": np.ones(width),
    }
    tensors["lm_head"] = matrix(config["vocab_size"], width, 3)
    tensors["lm_head"][:never_chosen] = 0
    for layer in range(config["num_hidden_layers"]):
        own = {
            "input_layernorm": np.ones(width),
            "self_attn.q_proj": matrix(queries, width, 2),
            "self_attn.k_proj": matrix(keys, width, 2),
            "self_attn.v_proj": matrix(keys, width),
            "self_attn.o_proj": matrix(width, queries),
            "post_attention_layernorm": np.ones(width),
            "mlp.gate_proj": matrix(inner, width),
            "mlp.up_proj": matrix(inner, width),
            "mlp.down_proj": matrix(width, inner),
        }
        tensors |= {f"model.layers.{layer}.{name}": values for name, values in own.items()}
    return {f"{name}.weight": values for name, values in tensors.items()}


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
