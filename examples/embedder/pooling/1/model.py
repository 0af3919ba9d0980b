"""The mean over the real tokens, at unit length."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        states, mask = (triton.get_input_tensor_by_name(request, name).as_numpy() for name in ("states", "mask"))
        summed = (states * mask[..., np.newaxis]).sum(axis=1)
        embedding = summed / np.linalg.norm(summed, axis=1, keepdims=True)
        return triton.InferenceResponse([triton.Tensor("embedding", embedding.astype(np.float32))])
