"""Stands in for Triton's `onnxruntime` backend, on top of its Python backend. It needs a whole configuration."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self.batching = config["max_batch_size"] > 0
        name = config.get("default_model_filename") or "model.onnx"
        self.session = onnxruntime.InferenceSession(Path(triton.get_model_dir(), name))

    def execute(self, requests: list[Any]) -> list[Any]:
        batches = [requests] if self.batching else [[request] for request in requests]
        return [response for batch in batches for response in self._answer(batch)]

    def _answer(self, requests: list[Any]) -> list[Any]:
        """Runs the requests as one batch, as the real backend does."""
        parts = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        inputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        names = [output.name for output in self.session.get_outputs()]
        ends = np.cumsum([len(next(iter(part.values()))) for part in parts[:-1]], dtype=int)
        outputs = {
            name: np.split(rows, ends) for name, rows in zip(names, self.session.run(names, inputs), strict=True)
        }
        return [
            triton.InferenceResponse([triton.Tensor(name, outputs[name][at]) for name in one.requested_output_names()])
            for at, one in enumerate(requests)
        ]
