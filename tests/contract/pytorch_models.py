"""`python pytorch_models.py STEP` runs real models as its standard input asks, and prints JSON.

It runs in a virtual environment with PyTorch and transformers 5, and imports nothing of this project.
"""

import copy
import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file


def save(directory: str, families: dict[str, dict], tokens: list[int]) -> dict[str, list]:
    """Saves a tiny model of each family. Returns its logits after each of the tokens."""
    logits = {}
    for name, fields in families.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields)).eval()
        for weights in model.parameters():  # as they start, biases and norms would have no effect
            weights.copy_((weights + 0.15 * torch.randn_like(weights)).bfloat16())
        logits[name] = model(torch.tensor([tokens])).logits[0].tolist()
        model.bfloat16().save_pretrained(Path(directory, name))
    return logits


def count(configs: dict[str, dict]) -> dict[str, tuple[dict, int]]:
    """Returns each configuration as it would be saved, and its model's parameter count. It allocates no weights."""
    counted = {}
    for name, fields in configs.items():
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
        saved = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        counted[name] = saved, sum(weights.numel() for weights in model.parameters())
    return counted


def answer(source: str, prompts: list[tuple[str, int]], dtype: str, fault: str = "", **settings: object) -> list[str]:
    """Returns the greedy answer to each prompt, of up to its number of tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype), **settings).eval()
    _FAULTS[fault](model)
    longest = max((tokenizer.encode(text) for text, _ in prompts), key=len)
    shared = model.model(torch.tensor([longest])).past_key_values
    answers = []
    for text, most in prompts:
        tokens, cache = tokenizer.encode(text), None
        if tokens == longest[: len(tokens)]:
            (cache := copy.deepcopy(shared)).crop(len(tokens) - 1 - len(longest))
        made = model.generate(torch.tensor([tokens]), past_key_values=cache, max_new_tokens=most, do_sample=False)
        answers.append(tokenizer.decode(made[0, len(tokens) :], skip_special_tokens=True))
    return answers


def fp8_copy(source: str, target: str) -> None:
    """Saves the weights in FP8 as Model Optimizer does, with one scale for each matrix."""
    tensors = load_file(Path(source, "model.safetensors"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale"] = _to_fp8(tensors[name])
    save_file(tensors, Path(target, "model.safetensors"))


def save_fp8(file: str, scales: str) -> list:
    """Saves an FP8 matrix with scales per matrix, per row or per block, and returns its values."""
    stored = (100 * torch.randn(300, 200) ** 3).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.rand({"matrix": (), "rows": (300, 1), "blocks": (3, 2)}[scales])
    save_file({"a.weight": stored, "a.weight_scale_inv" if scales == "blocks" else "a.weight_scale": scale}, file)
    spread = torch.kron(scale, torch.ones(128, 128))[:300, :200] if scales == "blocks" else scale
    return (stored.float() * spread).tolist()


def _to_fp8(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = values.abs().max().float() / 448
    return (values.float() / scale).to(torch.float8_e4m3fn), scale


def _rounded(values: torch.Tensor) -> torch.Tensor:
    small, scale = _to_fp8(values)
    return (small.float() * scale).to(values.dtype)


def _compute_in_fp8(model: torch.nn.Module) -> None:
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(_rounded(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: _rounded(inputs[0]))


def _swap_two_matrices(model: torch.nn.Module) -> None:
    layer = model.model.layers[15].mlp
    layer.gate_proj, layer.up_proj = layer.up_proj, layer.gate_proj


_FAULTS = {"": lambda _: None, "fp8": _compute_in_fp8, "swapped": _swap_two_matrices}

if __name__ == "__main__":
    with torch.no_grad():
        step = {step.__name__: step for step in (save, count, answer, fp8_copy, save_fp8)}[sys.argv[1]]
        print(json.dumps(step(**json.load(sys.stdin))))
