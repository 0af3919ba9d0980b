"""Stands in for Triton's `tensorrtllm` backend, on top of its Python backend."""

from pathlib import Path
from typing import Any

import numpy as np

from . import models, mpirun
from .engines import LlmError, load_engine, usable_gpus
from .executor import Built, Executor, Generation

_INPUTS = (
    *("input_ids", "input_lengths", "request_output_len", "end_id", "pad_id", "min_tokens", "exclude_input_in_output"),
    *("temperature", "runtime_top_k", "runtime_top_p", "presence_penalty", "frequency_penalty", "seed"),
    *("prompt_embedding_table", "prompt_vocab_size"),
)
_REQUIRED = (
    *("gpt_model_type", "gpt_model_path"),
    *("tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend"),
)
_OPTIONAL = (
    *("batch_scheduler_policy", "max_tokens_in_paged_kv_cache", "kv_cache_free_gpu_mem_fraction"),
    *("enable_kv_cache_reuse", "exclude_input_in_output", "FORCE_CPU_ONLY_INPUT_TENSORS", "max_attention_window_size"),
)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        _, parameters = models.configuration(arguments, _INPUTS, _REQUIRED, _OPTIONAL)
        if parameters["gpt_model_type"] not in ("inflight_batching", "inflight_fused_batching"):
            raise LlmError(f"unknown gpt_model_type {parameters['gpt_model_type']}")
        engine = models.read_config(parameters["gpt_model_path"])
        self.model, built = engine["pretrained_config"], Built(**engine["build_config"])
        rank, size = mpirun.world()
        if size != self.model["mapping"]["world_size"]:
            raise LlmError(f"the engine has {self.model['mapping']['world_size']} ranks, but MPI started {size}")
        gpu = usable_gpus(size, self.model["dtype"])[rank]
        load_engine(Path(parameters["gpt_model_path"], f"rank{rank}.engine"), gpu, rank)
        mpirun.meet()
        self.answer_only = parameters.get("exclude_input_in_output") == "true"
        self.reuses_cache = parameters.get("enable_kv_cache_reuse") != "false"
        cached_tokens = int(parameters.get("max_tokens_in_paged_kv_cache", built.max_seq_len))
        weights = Path(parameters["gpt_model_path"])
        self.executor = Executor(built, cached_tokens, self.model, weights, self.model["dtype"])

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self.executor.submit(self._generation(models.tensors(request), sender))
            except LlmError as error:
                models.send(sender, models.refusal(error))

    def _generation(self, inputs: dict[str, np.ndarray], sender: Any) -> Generation:
        prompt = inputs["input_ids"][0, : inputs["input_lengths"].item()].tolist()
        echo = [] if inputs.get("exclude_input_in_output", self.answer_only) else prompt

        def finish(result: list[int] | LlmError) -> None:
            if isinstance(result, LlmError):
                models.send(sender, models.refusal(result))
                return
            tokens = np.array([[echo + result]], np.int32)
            length = np.array([[tokens.size]], np.int32)
            models.send(sender, models.response(output_ids=tokens, sequence_length=length))

        generation = Generation(prompt, inputs["request_output_len"].item(), finish, inputs["end_id"].item())
        generation.min_tokens = inputs["min_tokens"].item() if "min_tokens" in inputs else 0
        if (table := inputs.get("prompt_embedding_table")) is not None:
            if self.reuses_cache:
                raise LlmError("with enable_kv_cache_reuse, a prompt table needs prompt_table_extra_ids")
            if (table.dtype.name, table.shape[2]) != (self.model["dtype"], self.model["hidden_size"]):
                raise LlmError(f"a prompt table of {table.dtype} {table.shape} does not fit {self.model}")
            if (visual := sum(token >= self.model["vocab_size"] for token in prompt)) != table.shape[1]:
                raise LlmError(f"the prompt has {visual} visual tokens, but its table has {table.shape[1]} rows")
            generation.table = table[0].copy()
        return generation
