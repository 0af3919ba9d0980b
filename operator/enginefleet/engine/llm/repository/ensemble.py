"""Defines the tensors that clients send, and renders the Triton ensemble that passes them to its steps."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from enginefleet.api.interface import DYNAMIC, Interface, Tensor
from enginefleet.api.spec.build import ShapeRange
from enginefleet.api.spec.llm import Checkpoint
from enginefleet.engine.llm.planning.limits import LlmLimits

PROMPT, MAX_TOKENS, IMAGES, ANSWER = "text_input", "max_tokens", "image_input", "text_output"
MIN_TOKENS, ANSWER_ONLY = "min_tokens", "exclude_input_in_output"
SAMPLING = {
    "temperature": "FP32",
    "top_k": "INT32",
    "top_p": "FP32",
    "presence_penalty": "FP32",
    "frequency_penalty": "FP32",
    "seed": "UINT64",
}


@dataclass(frozen=True)
class StepTensor:
    """Describes an input or output of one step."""

    name: str
    datatype: str
    dims: list[int]
    ensemble_tensor: str | None = None
    """The ensemble's tensor that it is mapped to, if any."""
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EnsembleStep:
    """Describes one model in the ensemble. Its name has an underscore, so it cannot equal an InferenceModel's."""

    name: str
    inputs: list[StepTensor]
    outputs: list[StepTensor]
    parameters: Mapping[str, object]
    settings: Mapping[str, Any]


def client_interface(checkpoint: Checkpoint, limits: LlmLimits, *, engine: bool) -> Interface:
    """Returns the tensors of a request, which has one prompt because TensorRT-LLM batches requests in flight."""
    optional = SAMPLING | ({MIN_TOKENS: "INT32"} if engine else {})
    inputs = [Tensor(name=PROMPT, datatype="BYTES", shape=[1]), Tensor(name=MAX_TOKENS, datatype="INT32", shape=[1])]
    accepted = []
    if limits.images:
        pixels = [3, checkpoint.image_size, checkpoint.image_size]
        inputs.append(Tensor(name=IMAGES, datatype="FP16", shape=[DYNAMIC if limits.images > 1 else 1, *pixels]))
        accepted.append({IMAGES: ShapeRange(min=[1, *pixels], opt=[1, *pixels], max=[limits.images, *pixels])})
    else:  # a prompt with visual tokens cannot be turned back into text
        optional[ANSWER_ONLY] = "BOOL"
    inputs += [Tensor(name=name, datatype=datatype, shape=[1], optional=True) for name, datatype in optional.items()]
    outputs = [Tensor(name=ANSWER, datatype="BYTES", shape=[DYNAMIC])]
    return Interface(inputs=inputs, outputs=outputs, accepted_shapes=accepted)


def optional_inputs(interface: Interface, names: Mapping[str, str], **settings: object) -> list[StepTensor]:
    """Returns a step's input for each optional input of the interface, renamed as `names` says."""
    return [
        StepTensor(
            names.get(tensor.name, tensor.name), tensor.datatype, [1], tensor.name, {"optional": True, **settings}
        )
        for tensor in interface.inputs
        if tensor.optional
    ]


def render_configs(name: str, interface: Interface, steps: list[EnsembleStep]) -> dict[str, str]:
    """Returns the `config.pbtxt` of the ensemble and of each step, by their paths in the repository."""
    scheduling = [
        {
            "model_name": s.name,
            "model_version": -1,
            "input_map": _tensor_map(s.inputs),
            "output_map": _tensor_map(s.outputs),
        }
        for s in steps
    ]
    ensemble = _render(
        name=name,
        platform="ensemble",
        input=[_tensor(t.name, t.datatype, t.shape) | {"optional": bool(t.optional)} for t in interface.inputs],
        output=[_tensor(t.name, t.datatype, t.shape) for t in interface.outputs],
        ensemble_scheduling={"step": scheduling},
    )
    # Triton needs a version directory even for an ensemble, which has no files.
    texts = {f"{name}/config.pbtxt": ensemble, f"{name}/1/empty": ""}
    return texts | {f"{step.name}/config.pbtxt": _render_step(step) for step in steps}


def _render_step(step: EnsembleStep) -> str:
    return _render(
        name=step.name,
        input=[_tensor(tensor.name, tensor.datatype, tensor.dims) | dict(tensor.settings) for tensor in step.inputs],
        output=[_tensor(tensor.name, tensor.datatype, tensor.dims) for tensor in step.outputs],
        parameters={key: {"string_value": str(value)} for key, value in step.parameters.items()},
        # These models choose their own GPUs. With KIND_GPU, Triton would start an instance on every GPU.
        instance_group=[{"count": 1, "kind": "KIND_CPU"}],
        **step.settings,
    )


def _tensor_map(tensors: Iterable[StepTensor]) -> dict[str, str]:
    return {tensor.name: tensor.ensemble_tensor for tensor in tensors if tensor.ensemble_tensor}


def _tensor(name: str, datatype: str, dims: list[int]) -> dict[str, Any]:
    return {"name": name, "data_type": "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}", "dims": dims}


def _render(**fields: Any) -> str:
    config = model_config_pb2.ModelConfig(**fields)
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
