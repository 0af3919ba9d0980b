"""Stands in for Triton's `onnxruntime` backend, on top of its Python backend. It needs a whole configuration."""

import json
from pathlib import Path
from typing import Any

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        name = json.loads(arguments["model_config"]).get("default_model_filename") or "model.onnx"
        self.session = onnxruntime.InferenceSession(Path(triton.get_model_dir(), name))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        names = request.requested_output_names()
        outputs = self.session.run(names, {tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        return triton.InferenceResponse([triton.Tensor(*pair) for pair in zip(names, outputs, strict=True)])
