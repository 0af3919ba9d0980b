"""Fits a model's `instance_group` to a pod, which has one GPU."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from enginefleet.engine.model_repository.config.pbtxt import Config
from enginefleet.engine.model_repository.report import Note

_FIELD = "instance_group"


def _is_on_cpu(group: Any) -> bool:
    """Whether the group runs on the CPU. With ONNX Runtime's backend, KIND_MODEL does too."""
    return group.kind in (group.KIND_CPU, group.KIND_MODEL)


def is_cpu_only(config: Config) -> bool:
    return bool(config.instance_group) and all(map(_is_on_cpu, config.instance_group))


def _on_one_gpu(config: Config) -> list[Any]:
    """Returns the groups that name no GPU, and those of the GPU that has the most instances."""
    counts: Counter[int] = Counter()
    for group in config.instance_group:
        counts.update(dict.fromkeys(group.gpus, 0 if group.passive else group.count or 1))
    busiest = max(sorted(counts), key=counts.__getitem__, default=None)
    return [group for group in config.instance_group if not group.gpus or busiest in group.gpus]


def engine_instances(config: Config) -> int:
    """Returns the engine's instance count. CPU groups do not count, since their size follows the CPU's cores."""
    groups = (group for group in _on_one_gpu(config) if not (group.passive or _is_on_cpu(group)))
    return sum(max(group.count, 1) for group in groups) or 1


def _names_other_gpus(config: Config) -> bool:
    return any(gpu for group in config.instance_group for gpu in group.gpus)


def move_to_first_gpu(config: Config) -> None:
    if _names_other_gpus(config):
        kept = _on_one_gpu(config)
        for group in [group for group in config.instance_group if group not in kept]:
            config.instance_group.remove(group)
        for group in (group for group in config.instance_group if group.gpus):
            group.gpus[:] = [0]


def instance_notes(config: Config, *, for_engine: bool) -> Iterator[Note]:
    if for_engine and any(map(_is_on_cpu, config.instance_group)):
        count = engine_instances(config)
        there = f"{count} instance{'s' * (count > 1)} on the GPU"
        what = f"it moves from the CPU to {there}" if is_cpu_only(config) else f"only its {there} remain"
        yield Note(f"{_FIELD}.kind", f"{what}. With `backend: onnxruntime` in spec.models, it stays on the CPU")
    if _names_other_gpus(config):
        yield Note(
            f"{_FIELD}.gpus", "a pod has one GPU, so only the instances of one GPU are kept. For more, raise replicas"
        )
