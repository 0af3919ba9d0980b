"""Describes shared GPUs, for a GpuNode's summary and for a model's status."""

from collections.abc import Iterable, Sequence

from enginefleet.api.shared_gpus import SharedGpuStatus
from enginefleet.controller.decide.placement.shared.room import SharedGpu

_LEAST_LOAD_CHANGE = 5  # in percent, since each change is a write


def gpu_status(node: str, gpu: SharedGpu, before: Iterable[SharedGpuStatus], namespace: str = "") -> SharedGpuStatus:
    """Describes the GPU. With a `namespace`, the models of others are only counted."""
    models = sorted({(occupant.namespace, occupant.model) for occupant in gpu.occupants if occupant.memory_mib})
    named = [model if namespace else f"{own}/{model}" for own, model in models if namespace in ("", own)]
    load = round(100 * sum(occupant.load for occupant in gpu.occupants))
    was = next((entry.load_percent for entry in before if entry.uuid == gpu.gpu.uuid), load)
    return SharedGpuStatus(
        node=node,
        uuid=gpu.gpu.uuid,
        gpu_class=gpu.gpu.gpu_class,
        memory_mib=gpu.gpu.usable_mib,
        reserved_mib=gpu.reserved_mib,
        load_percent=was if load and was and abs(load - was) < _LEAST_LOAD_CHANGE else load,
        models=named,
        other_models=len(models) - len(named),
    )


def usage_column(gpus: Sequence[SharedGpuStatus]) -> str:
    return ", ".join(
        f"{len(gpu.models)} model{'s' * (len(gpu.models) != 1)} "
        f"{gpu.reserved_mib / 1024:.1f}/{gpu.memory_mib / 1024:.1f}Gi {gpu.load_percent}%"
        for gpu in gpus
    )


def models_column(gpus: Sequence[SharedGpuStatus]) -> str:
    return "; ".join(",".join(gpu.models) or "-" for gpu in gpus)
