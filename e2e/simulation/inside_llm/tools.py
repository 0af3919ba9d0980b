"""Stands in for the checkpoint converters, `trtllm-build` and the multimodal builder.

Each knows only flags that the real tool has, under their full names, and refuses any other.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from ..gpus import Gpu
from ..inside import faults, machine
from .engines import LlmError, check_dtype, check_split, tensor_names, weight_bytes, write_engine

_TYPES = {"llama": ("llama", "mistral"), "qwen": ("qwen2", "qwen3"), "gpt": ("gpt2",)}
_DTYPES = ("auto", "float16", "bfloat16", "float32")


def convert(family: str) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--dtype", choices=_DTYPES, default="auto")
    parser.add_argument("--tp_size", type=int, default=1)
    if family == "gpt":
        parser.add_argument("--gpt_variant", choices=["gpt2"], required=True)
    flags = parser.parse_args()

    # The real converter goes by the words in the path too.
    if "vila" in flags.model_dir.lower():
        raise ModuleNotFoundError("No module named 'llava'")
    nested = any(name.startswith("language_model.") for name in tensor_names(Path(flags.model_dir)))
    if nested != ("llava" in flags.model_dir):
        raise LlmError(f"the weights in {flags.model_dir} do not have the names that its path promises")
    config = _read(Path(flags.model_dir))
    config = config["text_config"] if config["model_type"] == "llava" else config
    if config["model_type"] not in _TYPES[family]:
        raise LlmError(f"the {family} converter cannot read a model of type {config['model_type']}")
    if (method := config.get("quantization_config", {}).get("quant_method")) not in (None, "awq", "gptq"):
        raise LlmError(f"the converter cannot read weights that are quantised with {method}")
    check_split(config, flags.tp_size)
    converted = config | {
        "dtype": "float16" if flags.dtype == "auto" else flags.dtype,
        "hidden_size": config.get("hidden_size") or config["n_embd"],
        "max_position_embeddings": config.get("max_position_embeddings") or config["n_positions"],
        "rope_theta": config.get("rope_theta", 10000.0),  # as transformers 4 reads it
        "mapping": {"world_size": flags.tp_size, "tp_size": flags.tp_size},
        "rank_bytes": weight_bytes(Path(flags.model_dir)) // flags.tp_size,
    }
    _write(flags.output_dir, converted)
    _copy_weights(Path(flags.model_dir), flags.output_dir)


def build() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--checkpoint_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--gemm_plugin", choices=[*_DTYPES, "disable"])
    limits = {"max_batch_size": 2048, "max_input_len": 1024, "max_seq_len": None, "max_num_tokens": 8192}
    for name, default in limits.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--max_prompt_embedding_table_size", "--max_multimodal_len", type=int, default=0)
    parser.add_argument("--log_level", choices=["internal_error", "error", "warning", "info", "verbose", "debug"])
    parser.add_argument("--input_timing_cache", type=Path)
    parser.add_argument("--output_timing_cache", type=Path, default=Path("model.cache"))
    flags = parser.parse_args()

    model = _read(flags.checkpoint_dir)
    gpu = _building_gpu(model["rank_bytes"])
    check_dtype(gpu, model["dtype"])
    flags.max_seq_len = flags.max_seq_len or model["max_position_embeddings"]
    if flags.max_input_len > flags.max_seq_len:
        raise LlmError(f"max_input_len {flags.max_input_len} is above max_seq_len {flags.max_seq_len}")
    built = {name: getattr(flags, name) for name in (*limits, "max_prompt_embedding_table_size")}
    _write(flags.output_dir, {"pretrained_config": model, "build_config": built})
    _copy_weights(flags.checkpoint_dir, flags.output_dir)
    for rank in range(model["mapping"]["world_size"]):
        write_engine(flags.output_dir / f"rank{rank}.engine", gpu, model["rank_bytes"], rank)
    flags.output_timing_cache.write_text(gpu.name)
    print(f"[TRT-LLM] [I] Built for {gpu.name}: {built}")


def build_encoder() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model_type", choices=["llava", "vila"], required=True)
    parser.add_argument("--model_path", type=Path, required=True)
    parser.add_argument("--vila_path", type=Path)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--max_batch_size", type=int, default=4)
    flags = parser.parse_args()

    if flags.model_type == "llava":
        config = _read(flags.model_path)
        vision, hidden, merged, tower = config["vision_config"], config["text_config"]["hidden_size"], 1, ""
    elif flags.vila_path and (flags.vila_path / "llava").is_dir():
        vision, hidden = _read(flags.model_path / "vision_tower"), _read(flags.model_path / "llm")["hidden_size"]
        merged = 2 if _read(flags.model_path / "mm_projector")["mm_projector_type"] == "mlp_downsample" else 1
        tower = "vision_tower"
        tensor_names(flags.model_path / "mm_projector")
    else:
        raise ModuleNotFoundError("No module named 'llava'")
    tensor_names(flags.model_path / tower)
    _read(flags.model_path / tower, "preprocessor_config.json")
    side = -(-(vision["image_size"] // vision["patch_size"]) // merged)
    size = weight_bytes(flags.model_path / tower)
    write_engine(flags.output_dir / "model.engine", _building_gpu(size), size)
    built = {"model_type": flags.model_type, "precision": "float16", "max_batch_size": flags.max_batch_size}
    shapes = {"input_shape": [-1, 3, *[vision["image_size"]] * 2], "output_shape": [-1, side * side, hidden]}
    _write(flags.output_dir, {"builder_config": built | shapes})


class _Logger:
    def log(self, severity: object, line: str) -> None:
        print(f"[TRT] [{severity.name[0]}] {line}", flush=True)


def _building_gpu(size: int) -> Gpu:
    gpu = machine.visible_gpus()[0]
    if not (faults.build_survives(gpu, _Logger(), None) and faults.tactics_fit(size, _Logger())):
        sys.exit("RuntimeError: Failed building the engine")
    return gpu


def _copy_weights(origin: Path, target: Path) -> None:
    for path in origin.glob("*.safetensors"):
        shutil.copyfile(path, target / path.name)


def _read(directory: Path, name: str = "config.json") -> dict:
    return json.loads((directory / name).read_text())


def _write(directory: Path, config: dict) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
