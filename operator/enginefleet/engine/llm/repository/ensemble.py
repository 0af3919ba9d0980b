"""The model that clients call: its tensors, and the ensemble that passes them to the models behind it."""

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
    """A tensor of a model behind the ensemble."""

    name: str
    datatype: str
    dims: list[int]
    wire: str | None = None
    """The ensemble's tensor that it is joined to."""
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EnsembleStep:
    """A model behind the ensemble. Its name has an underscore, which no InferenceModel's can have."""

    name: str
    inputs: list[StepTensor]
    outputs: list[StepTensor]
    parameters: Mapping[str, object]
    settings: Mapping[str, Any]


def client_interface(checkpoint: Checkpoint, limits: LlmLimits, *, engine: bool) -> Interface:
    """One prompt a request: TensorRT-LLM forms the batches itself, from the requests that are in flight."""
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
    """A port for each optional input of the interface, under the name that `names` has for it, if any."""
    return [
        StepTensor(
            names.get(tensor.name, tensor.name), tensor.datatype, [1], tensor.name, {"optional": True, **settings}
        )
        for tensor in interface.inputs
        if tensor.optional
    ]


def render_configs(name: str, interface: Interface, stages: list[EnsembleStep]) -> dict[str, str]:
    """By path in the repository."""
    steps = [
        {
            "model_name": s.name,
            "model_version": -1,
            "input_map": _tensor_map(s.inputs),
            "output_map": _tensor_map(s.outputs),
        }
        for s in stages
    ]
    ensemble = _render(
        name=name,
        platform="ensemble",
        input=[_tensor(t.name, t.datatype, t.shape) | {"optional": bool(t.optional)} for t in interface.inputs],
        output=[_tensor(t.name, t.datatype, t.shape) for t in interface.outputs],
        ensemble_scheduling={"step": steps},
    )
    # Triton wants a version's directory even for an ensemble, which has nothing to put in it.
    texts = {f"{name}/config.pbtxt": ensemble, f"{name}/1/empty": ""}
    return texts | {f"{stage.name}/config.pbtxt": _render_step(stage) for stage in stages}


def _render_step(stage: EnsembleStep) -> str:
    return _render(
        name=stage.name,
        input=[_tensor(port.name, port.datatype, port.dims) | dict(port.settings) for port in stage.inputs],
        output=[_tensor(port.name, port.datatype, port.dims) for port in stage.outputs],
        parameters={key: {"string_value": str(value)} for key, value in stage.parameters.items()},
        # Each of these models places itself on the GPUs. Triton would start one on every GPU.
        instance_group=[{"count": 1, "kind": "KIND_CPU"}],
        **stage.settings,
    )


def _tensor_map(ports: Iterable[StepTensor]) -> dict[str, str]:
    return {port.name: port.wire for port in ports if port.wire}


def _tensor(name: str, datatype: str, dims: list[int]) -> dict[str, Any]:
    return {"name": name, "data_type": "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}", "dims": dims}


def _render(**fields: Any) -> str:
    config = model_config_pb2.ModelConfig(**fields)
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
