"""Turns an ONNX model's config.pbtxt into its engine's, so that clients and ensembles notice no change."""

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
    """Returns the one configuration for all served versions. `engines` has the verified interface of each."""
    newest, config = engines[-1], copy_of(graph.model.config)
    strip_for_engine(config)
    config.name, config.backend = graph.model.name, TENSORRT
    profiles = range(min(len(engine.accepted_shapes) for engine in engines))
    instances = engine_instances(graph.model.config)
    config.instance_group.add(count=instances, profile=[str(index) for index in profiles])

    may_batch = all(map(_may_batch, engines))
    is_batched = may_batch if graph.is_batched is None else graph.is_batched
    largest = min(max(next(iter(p.values())).max[0] for p in engine.accepted_shapes) for engine in engines)
    config.max_batch_size = largest if is_batched else 0
    _add_missing(config.input, [t for t in newest.inputs if not (is_stateful(config) and config.input)])
    _add_missing(config.output, [] if config.output else newest.outputs)
    for entries, tensors in ((config.input, newest.inputs), (config.output, newest.outputs)):
        for entry in entries:
            _fit_to_plan(entry, next(tensor for tensor in tensors if tensor.name == entry.name), is_batched)
    for engine in engines:
        for warmup in unfit_warmups(config, is_batched, engine.accepted_shapes):
            config.model_warmup.remove(warmup)
    for warmup in config.model_warmup if instances > 1 else ():
        warmup.count = max(warmup.count, instances)  # the TensorRT backend rotates the runs over the instances
    if graph.fixed_batch and graph.fixed_batch > 1:
        move_batch_axis_into_dims(config, graph.fixed_batch)
    elif graph.fixed_batch or (is_batched and may_batch):  # a batch of one holds only one request
        _enable_batcher(config)
    elif is_batched:
        disable_batching(config)
    return config


def unfit_warmups(config: Config, is_batched: bool, profiles: Sequence[ResolvedProfile]) -> list[Any]:
    """Returns the warm-ups that fit no profile. They must go, since one that fails keeps the model from loading."""
    reshaped = {entry.name for entry in config.input if entry.HasField("reshape")}

    def fit(warmup: Any, profile: ResolvedProfile) -> bool:
        rows = [warmup.batch_size or 1] * is_batched
        shapes = {
            n: [*rows, *warmup_input.dims]
            for n, warmup_input in warmup.inputs.items()
            if n in profile.keys() - reshaped
        }
        return fits({name: shape for name, shape in shapes.items() if len(shape) == len(profile[name].min)}, profile)

    return [warmup for warmup in config.model_warmup if not any(fit(warmup, profile) for profile in profiles)]


def engine_interface(graph: ModelGraph, config: Config, engines: Sequence[Interface]) -> ModelInterface:
    """Returns the interface that clients see of a model with this engine configuration."""
    joining = next((engine.joining for engine in engines if not _may_batch(engine)), engines[-1].joining)
    if not config.max_batch_size and all(map(_may_batch, engines)):
        joining = NO_BATCH_AXIS
    inputs = [client_tensor(config, entry) for entry in config.input]
    as_sent = {entry.name for entry in config.input if not entry.HasField("reshape")}
    return ModelInterface(
        name=config.name,
        backend=TENSORRT,
        versions=graph.model.versions,
        inputs=inputs,
        outputs=[client_tensor(config, entry) for entry in config.output],
        max_batch_size=config.max_batch_size,
        accepted_shapes=[{n: r for n, r in profile.items() if n in as_sent} for profile in engines[-1].accepted_shapes],
        derived_inputs=engines[-1].derived_inputs,
        joining=joining,
        comparisons=engines[-1].comparisons,
        sequence_idle_seconds=sequence_idle_seconds(config),
        decoupled=config.model_transaction_policy.decoupled or None,
    )


def _may_batch(engine: Interface) -> bool:
    return bool(engine.joining and engine.joining.enabled)


def _add_missing(entries: TensorConfig, tensors: Sequence[Tensor]) -> None:
    stated = {entry.name for entry in entries}
    for tensor in (tensor for tensor in tensors if tensor.name not in stated):
        entries.add(name=tensor.name)


def _fit_to_plan(entry: TensorConfig, tensor: Tensor, is_batched: bool) -> None:
    """Completes an input or output, with the plan's fixed sizes: the TensorRT backend refuses -1 for those."""
    complete_tensor_config(entry, tensor, is_batched)
    shape, stated = tensor.shape[is_batched:], inner_dims(entry)
    if not entry.HasField("reshape"):
        entry.dims[:] = map(max, stated, shape) if len(stated) == len(shape) else stated
    elif not stated and shape == [1]:  # a scalar, which the plan has with one axis
        entry.ClearField("reshape")


def _enable_batcher(config: Config) -> None:
    """Enables the batcher, as Triton would for a model without a scheduler, and drops oversized preferred batches."""
    if is_stateful(config) and not config.sequence_batching.HasField("oldest"):
        return
    batcher = config.sequence_batching.oldest if is_stateful(config) else config.dynamic_batching
    batcher.SetInParent()
    batcher.preferred_batch_size[:] = [size for size in batcher.preferred_batch_size if size <= config.max_batch_size]
