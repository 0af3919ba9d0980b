"""Turn an ONNX model's config.pbtxt into its engine's, so that clients and ensembles notice nothing. Pure."""

from collections.abc import Sequence
from typing import Any

from enginefleet.api.interface import Interface, ModelInterface, Tensor
from enginefleet.api.spec.repository import TENSORRT
from enginefleet.engine.model_repository.config.batching import disable_batching, move_batch_axis_into_dims
from enginefleet.engine.model_repository.config.fields import strip_for_engine
from enginefleet.engine.model_repository.config.instance_groups import engine_instances
from enginefleet.engine.model_repository.config.pbtxt import (
    NO_BATCH_AXIS,
    Config,
    TensorConfig,
    client_tensor,
    complete_tensor_config,
    copy_of,
    inner_dims,
    is_stateful,
    sequence_idle_seconds,
)
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.profiles.from_spec import ResolvedProfile, fits


def engine_config(graph: ModelGraph, engines: Sequence[Interface]) -> Config:
    """`engines` are what the gate found of each served version. Triton has one configuration for them all."""
    newest, config = engines[-1], copy_of(graph.model.config)
    strip_for_engine(config)
    config.name, config.backend = graph.model.name, TENSORRT
    profiles = range(min(len(engine.accepted_shapes) for engine in engines))
    instances = engine_instances(graph.model.config)
    config.instance_group.add(count=instances, profile=[str(index) for index in profiles])

    may_join = all(map(_may_join, engines))
    is_batched = may_join if graph.is_batched is None else graph.is_batched
    largest = min(max(next(iter(p.values())).max[0] for p in engine.accepted_shapes) for engine in engines)
    config.max_batch_size = largest if is_batched else 0
    _complete(config.input, [t for t in newest.inputs if not (is_stateful(config) and config.input)])
    _complete(config.output, [] if config.output else newest.outputs)
    for ports, tensors in ((config.input, newest.inputs), (config.output, newest.outputs)):
        for port in ports:
            _fit(port, next(tensor for tensor in tensors if tensor.name == port.name), is_batched)
    for engine in engines:
        for warmup in unfit_warmups(config, is_batched, engine.accepted_shapes):
            config.model_warmup.remove(warmup)
    for warmup in config.model_warmup if instances > 1 else ():
        warmup.count = max(warmup.count, instances)  # TensorRT's backend deals them out over the instances
    if graph.fixed_batch and graph.fixed_batch > 1:
        move_batch_axis_into_dims(config, graph.fixed_batch)
    elif graph.fixed_batch or (is_batched and may_join):  # a batch of one joins nothing
        _with_batcher(config)
    elif is_batched:
        disable_batching(config)
    return config


def unfit_warmups(config: Config, is_batched: bool, profiles: Sequence[ResolvedProfile]) -> list[Any]:
    """One that fails keeps the model from loading."""
    reshaped = {port.name for port in config.input if port.HasField("reshape")}

    def fit(warmup: Any, profile: ResolvedProfile) -> bool:
        rows = [warmup.batch_size or 1] * is_batched
        shapes = {n: [*rows, *given.dims] for n, given in warmup.inputs.items() if n in profile.keys() - reshaped}
        return fits({name: shape for name, shape in shapes.items() if len(shape) == len(profile[name].min)}, profile)

    return [warmup for warmup in config.model_warmup if not any(fit(warmup, profile) for profile in profiles)]


def engine_interface(graph: ModelGraph, config: Config, engines: Sequence[Interface]) -> ModelInterface:
    joining = next((engine.joining for engine in engines if not _may_join(engine)), engines[-1].joining)
    if not config.max_batch_size and all(map(_may_join, engines)):
        joining = NO_BATCH_AXIS
    inputs = [client_tensor(config, port) for port in config.input]
    as_sent = {port.name for port in config.input if not port.HasField("reshape")}
    return ModelInterface(
        name=config.name,
        backend=TENSORRT,
        versions=graph.model.versions,
        inputs=inputs,
        outputs=[client_tensor(config, port) for port in config.output],
        max_batch_size=config.max_batch_size,
        accepted_shapes=[{n: r for n, r in profile.items() if n in as_sent} for profile in engines[-1].accepted_shapes],
        derived_inputs=engines[-1].derived_inputs,
        joining=joining,
        comparisons=engines[-1].comparisons,
        sequence_idle_seconds=sequence_idle_seconds(config),
        decoupled=config.model_transaction_policy.decoupled or None,
    )


def _may_join(engine: Interface) -> bool:
    return bool(engine.joining and engine.joining.enabled)


def _complete(ports: TensorConfig, tensors: Sequence[Tensor]) -> None:
    stated = {port.name for port in ports}
    for tensor in (tensor for tensor in tensors if tensor.name not in stated):
        ports.add(name=tensor.name)


def _fit(port: TensorConfig, tensor: Tensor, is_batched: bool) -> None:
    """TensorRT's backend refuses a dynamic axis where the plan has a size."""
    complete_tensor_config(port, tensor, is_batched)
    shape, stated = tensor.shape[is_batched:], inner_dims(port)
    if not port.HasField("reshape"):
        port.dims[:] = map(max, stated, shape) if len(stated) == len(shape) else stated
    elif not stated and shape == [1]:  # a scalar, which the plan has with one axis
        port.ClearField("reshape")


def _with_batcher(config: Config) -> None:
    """Triton adds one to every model that has a batch axis and no scheduler."""
    if is_stateful(config) and not config.sequence_batching.HasField("oldest"):
        return
    batcher = config.sequence_batching.oldest if is_stateful(config) else config.dynamic_batching
    batcher.SetInParent()
    batcher.preferred_batch_size[:] = [size for size in batcher.preferred_batch_size if size <= config.max_batch_size]
