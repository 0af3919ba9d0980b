"""Stands in for Triton's `tensorrt` backend, on top of its Python backend."""

import ctypes
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from . import sticky
from .bf16 import to_array, to_tensor
from .engine import Engine, EngineError
from .model_config import MismatchError, check_labels, has_cuda_graph, loaded_profiles, select_profile


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.config = config = json.loads(arguments["model_config"])
        self.instance = arguments["model_instance_name"]
        self.batching = config["max_batch_size"] > 0
        self.context = sticky.Context()
        _load_plugins()
        try:
            check_labels(config, Path(triton.get_model_dir()).parent)
            path = Path(triton.get_model_dir(), config.get("default_model_filename") or "model.plan")
            self.engine = Engine(path, is_first_instance=self.instance.endswith("_0"))
            self.profiles = loaded_profiles(config, self.engine.header)
        except (EngineError, MismatchError) as error:
            raise triton.TritonModelException(str(error)) from None

    def execute(self, requests: list[Any]) -> list[Any]:
        # Triton batches only requests whose shapes agree beyond the batch axis.
        if self.batching:
            return self._answer(requests)
        return [response for request in requests for response in self._answer([request])]

    def _answer(self, requests: list[Any]) -> list[Any]:
        """Run the requests as one batch, which fails or succeeds as a whole."""
        header = self.engine.header
        parts = [{t.name(): to_array(t, header.inputs[t.name()].datatype) for t in r.inputs()} for r in requests]
        inputs = parts[0]
        if len(parts) > 1:
            inputs = {name: np.concatenate([part[name] for part in parts]) for name in inputs}
        try:
            if failure := self.context.failure():
                raise EngineError(failure)
            shapes = {name: value.shape for name, value in inputs.items()}
            index = select_profile(self.instance, self.profiles, shapes, self.batching)
            triton.Logger.log_verbose(f"Optimization profile {index} [{index}] is selected for {self.instance}")
            batch = len(next(iter(inputs.values()))) if self.batching else 1
            outputs = self.engine.run(inputs, batch, has_cuda_graph(self.config, self.profiles[index], shapes))
        except EngineError as error:
            # The real backend counts a failure. The Python backend does so only for an error that is raised.
            raise triton.TritonModelException(str(error)) from None
        except MismatchError as error:
            sticky.log_refusal()
            # The real backend calls even a shape outside the profile an internal error.
            refusal = triton.TritonError(str(error), triton.TritonError.INTERNAL)
            return [triton.InferenceResponse(error=refusal) for _ in requests]

        responses, start = [], 0
        for request, part in zip(requests, parts, strict=True):
            rows: Any = ...
            if self.batching:
                rows = slice(start, start := start + len(next(iter(part.values()))))
            names = request.requested_output_names()
            tensors = [to_tensor(name, outputs[name][rows], header.outputs[name].datatype) for name in names]
            responses.append(triton.InferenceResponse(tensors))
        return responses


def _load_plugins() -> None:
    """The Python backend passes on no backend configuration, so this reads the server's own command line."""
    flag = "--backend-config=tensorrt,plugins="
    for argument in Path(f"/proc/{os.getppid()}/cmdline").read_text().split("\0"):
        for library in argument.removeprefix(flag).split(";") if argument.startswith(flag) else ():
            ctypes.CDLL(library)
