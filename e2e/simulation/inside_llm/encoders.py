"""Stands in for the image's `multimodal_encoders` model."""

from pathlib import Path
from typing import Any

import numpy as np

from ..inside import machine
from . import models, mpirun
from .engines import LlmError, load_engine


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        _, parameters = models.configuration(arguments, ("IMAGE",), ("multimodal_model_path",), ("hf_model_path",))
        if (ranks := mpirun.world()[1]) > 1:  # the real one would hang
            raise LlmError(f"MPI_Init waits for {ranks} ranks, and only this one loads the encoder")
        load_engine(Path(parameters["multimodal_model_path"], "model.engine"), machine.visible_gpus()[0])
        self.built = models.read_config(parameters["multimodal_model_path"])["builder_config"]

    def execute(self, requests: list[Any]) -> list[Any]:
        images = [models.tensors(request)["IMAGE"][0] for request in requests]
        counts = [len(some) for some in images]
        largest = [self.built["max_batch_size"], *self.built["input_shape"][1:]]
        if sum(counts) > largest[0] or any(list(some.shape[1:]) != largest[1:] for some in images):
            error = LlmError(f"{sum(counts)} images do not satisfy any optimization profile; the largest is {largest}")
            return [models.refusal(error) for _ in requests]
        shape = self.built["output_shape"][1:]
        features = np.stack([np.resize(image, shape) for some in images for image in some])
        ones = [1] * len(requests)
        return self.postprocess_output_tensors(features, requests, ones, counts, [False] * len(requests), {})

    def postprocess_output_tensors(
        self,
        features: np.ndarray,
        requests: list[Any],
        batch_sizes: list[int],
        image_counts: list[int],
        skipped: list[bool],
        others: dict[str, np.ndarray],
    ) -> list[Any]:
        """Like the real one, it takes each row for a request, and so fails on a request with two images."""
        return [
            models.response(
                OUT_PROMPT_EMBEDDING_TABLE=table[np.newaxis],
                OUT_PROMPT_VOCAB_SIZE=np.full((batch_sizes[index], 1), len(table), np.int32),
            )
            for index, table in enumerate(features)
        ]
