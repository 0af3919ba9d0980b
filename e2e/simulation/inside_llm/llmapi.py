"""Stands in for the image's `llmapi` model."""

from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
import yaml

from . import models
from .engines import LlmError
from .executor import Generation
from .llm import load_checkpoint

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "seed")
_ANSWER_ONLY = "sampling_param_exclude_input_from_output"


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        models.configuration(arguments, ("text_input", _ANSWER_ONLY, *(f"sampling_param_{n}" for n in _SAMPLING)))
        settings = yaml.safe_load(Path(triton.get_model_dir(), "model.yaml").read_text())
        if settings.pop("triton_config")["decoupled"]:
            raise LlmError("model.yaml says decoupled, but config.pbtxt does not")
        self.tokenizer, self.executor = load_checkpoint(**settings)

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

        return Generation(prompt, inputs["sampling_param_max_tokens"].item(), finish, self.tokenizer.eos_token_id)
