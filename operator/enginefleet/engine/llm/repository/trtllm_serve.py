"""Generates the files and arguments for `trtllm-serve`, the OpenAI-compatible server in NVIDIA's image."""

from pathlib import Path

import yaml

from enginefleet.engine.llm import image
from enginefleet.engine.llm.build_commands import LANGUAGE_ENGINE
from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.transformers4 import runtime_files
from enginefleet.engine.llm.planning.limits import LlmLimits
from enginefleet.engine.llm.repository.pytorch_backend import cache_settings
from enginefleet.engine.triton.repository import Launch, Repository
from enginefleet.serving.command import REPOSITORY_DIRECTORY

# These have an underscore, so they cannot equal an InferenceModel's name.
_TOKENIZER, _OPTIONS = "tokenizer_files", "llm_options.yaml"


def openai_repository(name: str, limits: LlmLimits, source: Path, engine: Path | None) -> Repository:
    """Returns the server's files and arguments. It uses the PyTorch backend if `engine` is None.

    The model's directory is called `name`, because the server names the model after it.
    """
    present = files.list_files(source)
    names = {f"{name}/{file}": file for file in present}
    if engine:
        names = {f"{name}/{file}": file for file in present if file == files.GENERATION_SETTINGS}
        names |= {f"{_TOKENIZER}/{file}": file for file in present if not file.endswith(".safetensors")}
    flags = {
        "backend": "tensorrt" if engine else "pytorch",
        "tokenizer": tokenizer_directory(name, has_engine=engine is not None),
        "tp_size": limits.tensor_parallelism,
        "max_batch_size": limits.max_batch_size,
        "max_num_tokens": limits.max_num_tokens,
        "max_seq_len": limits.max_seq_len,
        "extra_llm_api_options": f"{REPOSITORY_DIRECTORY}/{_OPTIONS}",
    }
    options = {"kv_cache_config": cache_settings(limits), "return_perf_metrics": True}
    options |= {} if engine else {"dtype": limits.dtype, "max_input_len": limits.max_input_len}
    checkpoint, built = runtime_files(source, names), files.list_files(engine / LANGUAGE_ENGINE) if engine else []
    return Repository(
        texts=checkpoint.texts | {_OPTIONS: yaml.safe_dump(options)},
        engine_files={f"{name}/{file}": f"{LANGUAGE_ENGINE}/{file}" for file in built},
        source_files=checkpoint.source_files,
        launch=Launch(
            protocol="openai",
            arguments=[f"{REPOSITORY_DIRECTORY}/{name}", *(f"--{flag}={value}" for flag, value in flags.items())],
            environment=image.ENVIRONMENT,
        ),
    )


def tokenizer_directory(name: str, *, has_engine: bool) -> str:
    return f"{REPOSITORY_DIRECTORY}/{_TOKENIZER if has_engine else name}"


def has_chat_template(source: Path) -> bool:
    has_config = (source / files.TOKENIZER_CONFIG).is_file()
    is_inline = has_config and files.read_json(source, files.TOKENIZER_CONFIG).get("chat_template")
    return bool(is_inline) or any((source / name).is_file() for name in files.CHAT_TEMPLATES)
