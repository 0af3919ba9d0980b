"""Stands in for the image's `llmapi` model, and the LLM API beneath it."""

from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
import yaml

from . import models
from .engines import LlmError, check_split, occupy, tensor_names, usable_gpus, weight_bytes
from .executor import Built, Executor, Generation
from .tokenizer import AutoTokenizer

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "seed")
_ANSWER_ONLY = "sampling_param_exclude_input_from_output"
_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3")


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        models.configuration(arguments, ("text_input", _ANSWER_ONLY, *(f"sampling_param_{n}" for n in _SAMPLING)))
        settings = yaml.safe_load(Path(triton.get_model_dir(), "model.yaml").read_text())
        if settings.pop("triton_config")["decoupled"]:
            raise LlmError("model.yaml says decoupled, but config.pbtxt does not")
        self._load(**settings)

    def _load(
        self,
        model: str,
        kv_cache_config: dict[str, int],
        backend: str = "pytorch",
        dtype: str = "auto",
        tensor_parallel_size: int = 1,
        **limits: int,
    ) -> None:
        """An unknown argument ends in `Built`, which refuses it."""
        config = models.read_config(model)
        if backend != "pytorch" or config["model_type"] not in _TYPES:
            raise LlmError(f"the {backend} backend does not know the architecture {config['architectures']}")
        tensor_names(Path(model))
        check_split(config, tensor_parallel_size)
        usable_gpus(tensor_parallel_size, dtype)
        for rank in range(tensor_parallel_size):
            occupy(weight_bytes(Path(model)) // tensor_parallel_size, rank)
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.executor = Executor(Built(**limits), config["vocab_size"], kv_cache_config.pop("max_tokens"))
        if kv_cache_config:
            raise LlmError(f"unknown fields of kv_cache_config: {sorted(kv_cache_config)}")

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self.executor.submit(self._generation(models.tensors(request), sender))
            except LlmError as error:
                models.send(sender, models.refusal(error))

    def _generation(self, inputs: dict[str, np.ndarray], sender: Any) -> Generation:
        if inputs["text_input"].ndim != 1:
            raise LlmError("text_input must have one dimension")
        prompt = self.tokenizer.encode(inputs["text_input"][0].decode())
        echo = [] if inputs.get(_ANSWER_ONLY, False) else prompt

        def finish(result: list[int] | LlmError) -> None:
            if isinstance(result, LlmError):
                models.send(sender, models.refusal(result))
                return
            text = self.tokenizer.decode(echo + result).encode()
            models.send(sender, models.response(text_output=np.array([text], object)))

        return Generation(prompt, inputs["sampling_param_max_tokens"].item(), finish)
