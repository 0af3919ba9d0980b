"""The table of shared GPUs that `status` prints."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from enginefleet.api.shared_gpus import SharedGpuStatus


def shared_gpu_table(gpus: Sequence[SharedGpuStatus]) -> Table:
    table = Table("NODE", "SHARED GPU", "GPU CLASS", "RESERVED/MEMORY", "LOAD", "MODELS", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:-1]:
        column.no_wrap = True
    for gpu in gpus:
        short_uuid, memory = "-".join(gpu.uuid.split("-")[:2]), f"{gpu.reserved_mib}/{gpu.memory_mib} MiB"
        table.add_row(*map(Text, (gpu.node, short_uuid, gpu.gpu_class, memory, f"{gpu.load_percent}%", _models(gpu))))
    return table


def _models(gpu: SharedGpuStatus) -> str:
    others = f"{gpu.other_models} other{'s' * (gpu.other_models > 1)}" if gpu.other_models else ""
    return " and ".join(filter(None, [", ".join(gpu.models), others]))
