"""Generates the Triton repository for the PyTorch backend, in which the LLM API loads the checkpoint itself."""

from pathlib import Path

import yaml

from enginefleet.api.interface import Interface
from enginefleet.engine.llm import image
from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.transformers4 import runtime_files
from enginefleet.engine.llm.planning.limits import LlmLimits
from enginefleet.engine.llm.repository.ensemble import (
    ANSWER,
    ANSWER_ONLY,
    MAX_TOKENS,
    PROMPT,
    SAMPLING,
    EnsembleStep,
    StepTensor,
    optional_inputs,
    render_configs,
)
from enginefleet.engine.triton.repository import Launch, Repository
from enginefleet.serving.command import REPOSITORY_DIRECTORY

MODEL = "llm_api"
CHECKPOINT_FILES = f"{MODEL}/1/checkpoint"


def pytorch_repository(name: str, limits: LlmLimits, interface: Interface, source: Path) -> Repository:
    checkpoint = runtime_files(source, {f"{CHECKPOINT_FILES}/{file}": file for file in files.list_files(source)})
    texts = render_configs(name, interface, [_step(interface)]) | image.model_code("llmapi/tensorrt_llm", MODEL)
    return Repository(
        texts=texts | checkpoint.texts | {f"{MODEL}/1/model.yaml": _model_yaml(limits)},
        source_files=checkpoint.source_files,
        # The LLM API starts its own workers, so one Triton is enough for any tensor parallelism.
        launch=Launch(environment=image.ENVIRONMENT),
    )


def _step(interface: Interface) -> EnsembleStep:
    names = {name: f"sampling_param_{name}" for name in SAMPLING}
    names[ANSWER_ONLY] = "sampling_param_exclude_input_from_output"
    inputs = [
        StepTensor("text_input", "BYTES", [-1], PROMPT),
        StepTensor("sampling_param_max_tokens", "INT32", [1], MAX_TOKENS),
        *optional_inputs(interface, names),
    ]
    return EnsembleStep(MODEL, inputs, [StepTensor("text_output", "BYTES", [-1], ANSWER)], {}, {"backend": "python"})


def cache_settings(limits: LlmLimits) -> dict[str, object]:
    """Returns the LLM API's `kv_cache_config`."""
    window = {"max_attention_window": [limits.attention_window]} if limits.attention_window else {}
    # A recurrent state cannot be cut back to a shared prefix, and 1.2 refuses to load with reuse left on.
    reuse = {"enable_block_reuse": False} if limits.is_recurrent else {}
    return {"max_tokens": limits.max_cached_tokens, **window, **reuse}


def _model_yaml(limits: LlmLimits) -> str:
    return yaml.safe_dump(
        {
            "model": f"{REPOSITORY_DIRECTORY}/{CHECKPOINT_FILES}",
            "backend": "pytorch",
            "dtype": limits.dtype,
            "tensor_parallel_size": limits.tensor_parallelism,
            "max_batch_size": limits.max_batch_size,
            "max_input_len": limits.max_input_len,
            "max_seq_len": limits.max_seq_len,
            "max_num_tokens": limits.max_num_tokens,
            "kv_cache_config": cache_settings(limits),
            "triton_config": {"max_batch_size": 0, "decoupled": False},
        }
    )
