"""Checks an ONNX model's config.pbtxt against its graph, and derives the engine's options from the two."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import onnx

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.api.names import fingerprint
from enginefleet.api.spec.build import EngineOptions, Validation
from enginefleet.api.spec.repository import ModelOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.model_repository.config.fields import check_for_engine
from enginefleet.engine.model_repository.config.pbtxt import (
    Config,
    TensorConfig,
    datatype,
    inner_dims,
    invalid,
    is_stateful,
    shapes_compatible,
)
from enginefleet.engine.model_repository.source.layout import ModelDirectory
from enginefleet.engine.onnx.graph.loading import external_files, read_graph
from enginefleet.engine.profiles.from_spec import WILDCARD
from enginefleet.engine.triton.config import CONFIG_FILE
from enginefleet.transfer.tree import file_digest

_RENAMED_TYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16", "STRING": "BYTES"}


@dataclass(frozen=True)
class ModelGraph:
    """One version of an ONNX model. It may be one that only ONNX Runtime can serve."""

    model: ModelDirectory
    version: int
    file: str
    """The graph's path from the repository's root. `weights` are its external data files, from there too."""
    weights: list[str]
    inputs: list[Tensor]
    outputs: list[Tensor]
    is_batched: bool | None
    """Whether the configuration's dims leave out a batch axis, or None if it does not say."""
    fixed_batch: int | None = None
    """The size of the graph's first axis if that is fixed at `max_batch_size`, as a prebuilt plan's may be."""

    @property
    def name(self) -> str:
        return f"{self.model.name}/{self.version}"

    @property
    def fixed_shapes(self) -> dict[str, list[int]]:
        """The input shapes that the configuration narrows. Existing clients cannot have sent any others."""
        stated = {
            entry.name: full_shape(entry, bool(self.is_batched), self.fixed_batch) for entry in self.model.config.input
        }
        pairs = ((t, [*map(max, t.shape, stated[t.name])]) for t in self.inputs if t.name in stated and t.shape)
        return {tensor.name: shape for tensor, shape in pairs if shape != tensor.shape}

    @property
    def has_dynamic_first_axis(self) -> bool:
        """Whether every input and output starts with a dynamic axis, which Triton could use as the batch axis."""
        return all(tensor.shape[:1] == [DYNAMIC] for tensor in (*self.inputs, *self.outputs))

    @property
    def kept_outputs(self) -> list[str] | None:
        """The outputs that the configuration lists or keeps as sequence state, or None if that is all of them."""
        config = self.model.config
        named = {entry.name for entry in config.output} | {
            state.output_name for state in config.sequence_batching.state
        }
        kept = [tensor.name for tensor in self.outputs if tensor.name in named]
        return kept if config.output and len(kept) < len(self.outputs) else None

    def digest(self, root: Path) -> str:
        """Returns a digest of everything in the repository that affects this graph's plan."""
        files = [file_digest(root / name) for name in (self.file, *self.weights)]
        return fingerprint([files, self.model.config.max_batch_size, self.fixed_shapes, *(self.kept_outputs or [])], 20)

    def check_compilable(self) -> None:
        check_for_engine(self.model.config)
        names = {tensor.name for tensor in self.inputs}
        if weights := [entry.name for entry in self.model.config.input if entry.name not in names]:
            message = f"its input {weights[0]!r} takes the place of an initializer, which is a constant in an engine"
            raise Failure(Reason.UNSUPPORTED_DATA_TYPE, message)

    def engine_options(self, defaults: EngineOptions, own: ModelOptions) -> EngineOptions:
        """Returns the build options: `spec.models` overrides the config.pbtxt, which overrides `spec.build`."""
        shapes = {tensor.name: tensor.shape for tensor in self.inputs} | self.fixed_shapes
        named = ({n: r for n, r in profile.items() if n in (*shapes, WILDCARD)} for profile in defaults.profiles)
        has_batch = any(shape[:1] == [DYNAMIC] for shape in shapes.values())
        batch = self.model.config.max_batch_size or (defaults.max_batch_size if has_batch else None)
        return own.engine_options(defaults.replace(profiles=[*filter(None, named)], max_batch_size=batch))

    def validation(self, defaults: Validation, own: ModelOptions) -> Validation:
        """Returns the model's own validation options, or the defaults with only the samples that fit its inputs."""
        names = {tensor.name for tensor in self.inputs}
        return own.validation or defaults.replace(samples=[s for s in defaults.samples if s.keys() == names])


def full_shape(entry: TensorConfig, is_batched: bool, fixed_batch: int | None = None) -> list[int]:
    return [fixed_batch or DYNAMIC] * is_batched + inner_dims(entry)


def read_graphs(root: Path, model: ModelDirectory) -> list[ModelGraph]:
    return [_read(root, model, version, f"{model.name}/{file}") for version, file in model.graphs.items()]


def _read(root: Path, model: ModelDirectory, version: int, file: str) -> ModelGraph:
    proto = read_graph(root / file)
    weights = [str(PurePosixPath(file).parent / location) for location in sorted(external_files(proto))]
    if missing := [name for name in weights if not (root / name).is_file()]:
        raise Failure(Reason.MISSING_EXTERNAL_DATA, f"the weights file {missing[0]!r} is not in the repository")
    constants = {tensor.name for tensor in proto.graph.initializer}
    inputs = [_tensor(value) for value in proto.graph.input if value.name not in constants]
    outputs = [_tensor(value) for value in proto.graph.output]
    is_batched = _is_batched(model.config, [*inputs, *outputs])
    # In a ragged batch, the graph's shapes are not those of a request.
    ragged = {entry.name for entry in model.config.input if entry.allow_ragged_batch}
    ragged |= {name for output in model.config.batch_output for name in output.target_name}
    # ONNX Runtime lets a request replace an initializer that the graph also lists as an input.
    stated, size = {entry.name for entry in model.config.input}, model.config.max_batch_size
    fed = [*inputs, *(_tensor(value) for value in proto.graph.input if value.name in constants & stated)]
    firsts = {tensor.shape[0] for tensor in fed if tensor.shape and tensor.name not in ragged}
    is_fixed = firsts - {DYNAMIC} == {size} and (size == 1 or not is_stateful(model.config))
    fixed_batch = size if is_fixed else None
    for side, entries, tensors in (("input", model.config.input, fed), ("output", model.config.output, outputs)):
        known = {tensor.name: tensor.replace(shape=[]) if tensor.name in ragged else tensor for tensor in tensors}
        for entry in entries:
            _check_tensor_config(side, entry, known, bool(is_batched), fixed_batch, file)
    return ModelGraph(model, version, file, weights, inputs, outputs, is_batched, fixed_batch)


def _tensor(value: onnx.ValueInfoProto) -> Tensor:
    """Describes a value. The shape is empty for a scalar, and where the graph does not state it."""
    described = value.type.tensor_type
    kind = next((name for name, code in onnx.TensorProto.DataType.items() if code == described.elem_type), "UNDEFINED")
    shape = [dim.dim_value if dim.dim_value > 0 else DYNAMIC for dim in described.shape.dim]
    return Tensor(name=value.name, datatype=_RENAMED_TYPES.get(kind, kind), shape=shape)


def _is_batched(config: Config, tensors: list[Tensor]) -> bool | None:
    """Whether there is a batch axis. Without `max_batch_size`, Triton assumes one if all dims are one axis short."""
    ranks = {tensor.name: len(tensor.shape) for tensor in tensors if tensor.shape}
    stated = [entry for entry in (*config.input, *config.output) if entry.name in ranks and entry.dims]
    if config.max_batch_size or not stated:
        return config.max_batch_size > 0 or None
    return all(len(inner_dims(entry)) + 1 == ranks[entry.name] for entry in stated)


def _check_tensor_config(
    side: str, entry: TensorConfig, tensors: dict[str, Tensor], is_batched: bool, fixed_batch: int | None, file: str
) -> None:
    subject = f"{CONFIG_FILE} has the {side} {entry.name!r}"
    if not (tensor := tensors.get(entry.name)):
        raise invalid(f"{subject}, but the {side}s of {file} are {', '.join(tensors)}")
    if entry.data_type and datatype(entry) != tensor.datatype:
        raise invalid(f"{subject} as {datatype(entry)}, but {file} has {tensor.datatype}")
    if not (tensor.shape and entry.dims):
        return
    shape = full_shape(entry, is_batched)
    if is_batched and tensor.shape[0] not in (DYNAMIC, fixed_batch):
        remedy = f"export it with a dynamic first axis, or set max_batch_size to 0 and its dims to {tensor.shape}"
        raise invalid(f"{subject} with a batch axis, but {file} has the shape {tensor.shape}: {remedy}")
    if not shapes_compatible(shape, tensor.shape):
        raise invalid(
            f"{subject} with the shape {shape}{', batch axis included' * is_batched}, but {file} has {tensor.shape}"
        )
