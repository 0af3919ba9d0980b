"""Checks an ensemble's steps, as Triton does when it loads one."""

from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from enginefleet.api.interface import ModelInterface, Tensor
from enginefleet.engine.model_repository.config.pbtxt import Config, invalid, shapes_compatible

_LATEST = -1


@dataclass(frozen=True)
class _TensorUse:
    """A place where one of the ensemble's tensors is produced or consumed."""

    place: str
    tensor: Tensor | None
    """The tensor as it is declared there, or None if the model declares its tensors only as it loads."""
    is_batched: bool

    @property
    def dims(self) -> list[int]:
        return self.tensor.shape[self.is_batched :] if self.tensor else []


def check_no_cycle(models: Mapping[str, ModelInterface]) -> None:
    try:
        TopologicalSorter({name: model.steps or [] for name, model in models.items()}).prepare()
    except CycleError as error:
        raise invalid(f"ensembles call each other in a circle: {' -> '.join(error.args[1])}") from None


def check_ensemble(config: Config, own: ModelInterface, models: Mapping[str, ModelInterface]) -> None:
    """Raises unless every tensor has one producer, whose type and shape match those of its consumers."""
    if not (steps := config.ensemble_scheduling.step):
        raise invalid("the ensemble has no steps")
    is_batched = own.max_batch_size > 0
    produced = {tensor.name: _TensorUse("the ensemble's input", tensor, is_batched) for tensor in own.inputs}
    consumed = [(tensor.name, _TensorUse("the ensemble's output", tensor, is_batched)) for tensor in own.outputs]
    for number, step in enumerate(steps, start=1):
        model = _called_model(f"step {number}", step, own, models)
        consumed += _tensor_uses(f"step {number}", "input", step.input_map, model, model.inputs)
        for name, use in _tensor_uses(f"step {number}", "output", step.output_map, model, model.outputs):
            if produced.setdefault(name, use) is not use:
                raise invalid(f"the tensor {name!r} is both {produced[name].place} and {use.place}")
    for name, use in consumed:
        if name not in produced:
            raise invalid(f"{use.place} is the tensor {name!r}, which nothing gives; there are {', '.join(produced)}")
        _check_match(name, produced[name], use)
    if unused := [tensor.name for tensor in own.inputs if tensor.name not in dict(consumed)]:
        raise invalid(f"no step takes the ensemble's input {unused[0]!r}")


def _called_model(place: str, step: Any, own: ModelInterface, models: Mapping[str, ModelInterface]) -> ModelInterface:
    if not (model := models.get(step.model_name)):
        others = ", ".join(name for name in models if name != own.name) or "no others"
        raise invalid(f"{place} calls {step.model_name!r}, which is not a model of the repository; it has {others}")
    if step.model_version not in (_LATEST, *model.versions):
        hint = "" if step.model_version else "; set model_version to -1 for the latest"
        raise invalid(
            f"{place} calls version {step.model_version} of {model.name!r}, which serves {model.versions}{hint}"
        )
    if 0 < model.max_batch_size < own.max_batch_size:
        message = f"max_batch_size is {own.max_batch_size}, but {model.name!r} in {place} takes {model.max_batch_size}"
        raise invalid(message)
    if unfed := [tensor.name for tensor in model.inputs if not (tensor.optional or tensor.name in step.input_map)]:
        raise invalid(f"{place} gives {model.name!r} nothing for its input {unfed[0]!r}")
    return model


def _tensor_uses(
    place: str, side: str, mapping: Mapping[str, str], model: ModelInterface, tensors: list[Tensor]
) -> list[tuple[str, _TensorUse]]:
    known = {tensor.name: tensor for tensor in tensors}
    if unknown := [name for name in sorted(mapping) if known and name not in known]:
        raise invalid(
            f"{place} maps the {side} {unknown[0]!r}, but the {side}s of {model.name!r} are {', '.join(known)}"
        )
    return [
        (mapping[name], _TensorUse(f"the {side} {name!r} of {model.name!r}", known.get(name), model.max_batch_size > 0))
        for name in sorted(mapping)
    ]


def _check_match(name: str, producer: _TensorUse, consumer: _TensorUse) -> None:
    if not (producer.tensor and consumer.tensor):
        return
    one, other = producer.tensor, consumer.tensor
    if one.datatype != other.datatype:
        raise invalid(
            f"the tensor {name!r} is {one.datatype} as {producer.place}, but {other.datatype} as {consumer.place}"
        )
    if (
        one.shape
        and other.shape
        and not (shapes_compatible(one.shape, other.shape) or shapes_compatible(producer.dims, consumer.dims))
    ):
        raise invalid(f"the tensor {name!r} is {one.shape} as {producer.place}, but {other.shape} as {consumer.place}")
