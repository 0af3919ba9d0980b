"""Defines the ensemble's steps for an engine: preprocessing, the vision encoder, the engine and postprocessing.

Their tensors and parameters must match what the code in NVIDIA's image reads.
"""

from typing import Any

from enginefleet.api.interface import Interface
from enginefleet.engine.llm.planning.limits import LlmLimits
from enginefleet.engine.llm.repository.ensemble import (
    ANSWER,
    IMAGES,
    MAX_TOKENS,
    PROMPT,
    EnsembleStep,
    StepTensor,
    optional_inputs,
)
from enginefleet.serving.command import REPOSITORY_DIRECTORY

PREPROCESSING, VISION, ENGINE, POSTPROCESSING = "llm_preprocessing", "llm_vision", "llm_engine", "llm_postprocessing"
TOKENIZER_FILES, VISION_FILES, ENGINE_FILES = f"{PREPROCESSING}/1/tokenizer", f"{VISION}/1/engine", f"{ENGINE}/1/engine"
QUERY, OUTPUT_LENGTH, INPUT_LENGTH = "QUERY", "REQUEST_OUTPUT_LEN", "REQUEST_INPUT_LEN"

_OPTIONAL = {"optional": True}
_RAGGED = {"allow_ragged_batch": True}
_SCALAR: dict[str, Any] = {"shape": []}


def ensemble_steps(interface: Interface, limits: LlmLimits) -> list[EnsembleStep]:
    vision = [_vision(limits)] if limits.images else []
    return [_preprocessing(limits), *vision, _engine(interface, limits), _postprocessing(limits)]


def _preprocessing(limits: LlmLimits) -> EnsembleStep:
    parameters: dict[str, object] = {
        "tokenizer_dir": _path(TOKENIZER_FILES),
        "add_special_tokens": "true",
        "gpt_model_path": _path(ENGINE_FILES),
        "multimodal_model_path": _path(VISION_FILES) if limits.images else "",
        "max_num_images": limits.images,
    }
    # The unmapped tensors are unused, but the model looks up their types when it loads.
    inputs = [
        StepTensor(QUERY, "BYTES", [1], PROMPT),
        StepTensor(OUTPUT_LENGTH, "INT32", [1], MAX_TOKENS),
        StepTensor("EMBEDDING_BIAS_WORDS", "BYTES", [-1], settings=_OPTIONAL),
        StepTensor("EMBEDDING_BIAS_WEIGHTS", "FP32", [-1], settings=_OPTIONAL),
    ]
    outputs = [
        StepTensor("INPUT_ID", "INT32", [-1], "_input_ids"),
        StepTensor(INPUT_LENGTH, "INT32", [1], "_input_length"),
        StepTensor(OUTPUT_LENGTH, "INT32", [1], "_output_length"),
        StepTensor("OUT_END_ID", "INT32", [1], "_end_id"),
        StepTensor("OUT_PAD_ID", "INT32", [1], "_pad_id"),
        StepTensor("DECODER_INPUT_ID", "INT32", [-1]),
        StepTensor("REQUEST_DECODER_INPUT_LEN", "INT32", [1]),
        StepTensor("BAD_WORDS_IDS", "INT32", [2, -1]),
        StepTensor("STOP_WORDS_IDS", "INT32", [2, -1]),
        StepTensor("EMBEDDING_BIAS", "FP32", [-1]),
        StepTensor("OUT_PROMPT_TABLE_EXTRA_IDS", "UINT64", [-1]),
        StepTensor("PIXEL_VALUES", "FP16", [-1, -1, -1, -1]),
        StepTensor("IMAGE_SIZES", "INT64", [-1, 2]),
    ]
    # No dynamic batching: the model raises on a prompt with too many images, which would fail its whole batch.
    settings = {"backend": "python", "max_batch_size": limits.max_batch_size}
    return EnsembleStep(PREPROCESSING, inputs, outputs, parameters, settings)


def _vision(limits: LlmLimits) -> EnsembleStep:
    inputs = [StepTensor("IMAGE", "FP16", [-1, -1, -1, -1], IMAGES)]
    outputs = [
        StepTensor("OUT_PROMPT_EMBEDDING_TABLE", "FP16", [-1, -1], "_prompt_table"),
        StepTensor("OUT_PROMPT_VOCAB_SIZE", "INT32", [1], "_prompt_table_rows"),
    ]
    return EnsembleStep(
        VISION, inputs, outputs, {"multimodal_model_path": _path(VISION_FILES)}, _batched("python", limits)
    )


def _engine(interface: Interface, limits: LlmLimits) -> EnsembleStep:
    scalar = {"reshape": _SCALAR}
    inputs = [
        StepTensor("input_ids", "INT32", [-1], "_input_ids", _RAGGED),
        StepTensor("input_lengths", "INT32", [1], "_input_length", scalar),
        StepTensor("request_output_len", "INT32", [1], "_output_length", scalar),
        StepTensor("end_id", "INT32", [1], "_end_id", scalar),
        StepTensor("pad_id", "INT32", [1], "_pad_id", scalar),
        *optional_inputs(interface, {"top_k": "runtime_top_k", "top_p": "runtime_top_p"}, **scalar),
    ]
    parameters: dict[str, object] = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": _path(ENGINE_FILES),
        "batch_scheduler_policy": "guaranteed_no_evict",
        "max_tokens_in_paged_kv_cache": min(limits.max_cached_tokens, 2**31 - 1),
        # Guided decoding is off, but the backend refuses to load without these keys.
        **dict.fromkeys(("tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend"), ""),
    }
    if limits.attention_window:
        parameters["max_attention_window_size"] = limits.attention_window
    if limits.images:
        inputs.append(StepTensor("prompt_embedding_table", "FP16", [-1, -1], "_prompt_table", _RAGGED))
        inputs.append(StepTensor("prompt_vocab_size", "INT32", [1], "_prompt_table_rows", scalar))
        parameters |= {
            "FORCE_CPU_ONLY_INPUT_TENSORS": "no",
            "exclude_input_in_output": "true",
            # Every image has the same token IDs, so a reused block could be another image's.
            "enable_kv_cache_reuse": "false",
            # The encoder loads at the same time, on the first GPU.
            "kv_cache_free_gpu_mem_fraction": 0.75,
        }
    outputs = [
        StepTensor("output_ids", "INT32", [-1, -1], "_output_ids"),
        StepTensor("sequence_length", "INT32", [-1], "_sequence_length"),
    ]
    settings = _batched("tensorrtllm", limits) | {"model_transaction_policy": {"decoupled": False}}
    return EnsembleStep(ENGINE, inputs, outputs, parameters, settings)


def _postprocessing(limits: LlmLimits) -> EnsembleStep:
    inputs = [
        StepTensor("TOKENS_BATCH", "INT32", [-1, -1], "_output_ids"),
        StepTensor("SEQUENCE_LENGTH", "INT32", [-1], "_sequence_length"),
    ]
    parameters = {"tokenizer_dir": _path(TOKENIZER_FILES), "skip_special_tokens": "true"}
    outputs = [StepTensor("OUTPUT", "BYTES", [-1], ANSWER)]
    return EnsembleStep(POSTPROCESSING, inputs, outputs, parameters, _batched("python", limits))


def _batched(backend: str, limits: LlmLimits) -> dict[str, Any]:
    return {"backend": backend, "max_batch_size": limits.max_batch_size, "dynamic_batching": {}}


def _path(inside: str) -> str:
    return f"{REPOSITORY_DIRECTORY}/{inside}"
