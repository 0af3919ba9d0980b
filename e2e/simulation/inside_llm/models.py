"""What the stand-in Triton models share: checking a configuration, and reading and answering requests."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .engines import LlmError


def configuration(
    arguments: dict[str, str],
    inputs: Collection[str],
    required: Collection[str] = (),
    optional: Collection[str] = (),
) -> tuple[dict[str, Any], dict[str, str]]:
    """The configuration and its parameters, if it has no input or parameter that the real model would not read."""
    config = json.loads(arguments["model_config"])
    parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
    faults = {
        "unknown input": {tensor["name"] for tensor in config["input"]} - set(inputs),
        "unknown parameter": parameters.keys() - {*required, *optional},
        "missing parameter": set(required) - parameters.keys(),
        "unfilled template in": {key for key, value in parameters.items() if "${" in value},
    }
    for fault, names in faults.items():
        if names:
            raise LlmError(f"{config['name']}: {fault} {', '.join(sorted(names))}")
    return config, parameters


def read_config(directory: str) -> dict[str, Any]:
    return json.loads(Path(directory, "config.json").read_text())


def tensors(request: Any) -> dict[str, np.ndarray]:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def response(**outputs: np.ndarray) -> Any:
    return triton.InferenceResponse([triton.Tensor(name, value) for name, value in outputs.items()])


def refusal(error: LlmError) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(str(error)))


def send(sender: Any, reply: Any) -> None:
    sender.send(reply, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
