"""Stands in for the image's `postprocessing` model."""

from typing import Any

import numpy as np

from . import models
from .tokenizer import AutoTokenizer


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        _, parameters = models.configuration(
            arguments, ("TOKENS_BATCH", "SEQUENCE_LENGTH"), ("tokenizer_dir",), ("skip_special_tokens",)
        )
        self.tokenizer = AutoTokenizer.from_pretrained(parameters["tokenizer_dir"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(models.tensors(request)) for request in requests]

    def _answer(self, inputs: dict[str, np.ndarray]) -> Any:
        text = self.tokenizer.decode(inputs["TOKENS_BATCH"][0, 0, : inputs["SEQUENCE_LENGTH"].item()])
        return models.response(OUTPUT=np.array([text.encode()], object))  # the real one has no batch axis either
