"""The settings among which a search chooses, and the limits that it keeps."""

from dataclasses import dataclass

from enginefleet.api.calibration import Calibration
from enginefleet.api.spec.build import LEAST_SM_FOR_FP8, EnginePrecision
from enginefleet.api.tuning import SearchLimits, Setting

LARGEST_BATCH = 256
MOST_INSTANCES = 4
QUEUE_DELAYS_MICROSECONDS = (100, 500, 1000, 2000, 5000)
_USABLE_MEMORY_SHARE = 0.9  # the rest is for fragmentation, and for drivers that differ between nodes


@dataclass(frozen=True)
class Space:
    """What a search may try on one GPU class."""

    ordinary: Setting
    limits: SearchLimits
    gpu_memory_mib: int
    precisions: tuple[EnginePrecision, ...] = ()
    """The precisions to try besides the ordinary one, from the most exact to the least."""
    has_preferred_batches: bool = False

    @property
    def memory_mib(self) -> int:
        usable = int(self.gpu_memory_mib * _USABLE_MEMORY_SHARE)
        return min(usable, self.limits.memory_mib or usable)

    @property
    def batches(self) -> list[int]:
        """The ordinary batch and the powers of two above it. Triton forms no batch above its largest preferred one."""
        least = self.ordinary.max_batch_size
        if not (self.limits.serving and least) or self.has_preferred_batches:
            return [least]
        return [least, *(2**power for power in range(least.bit_length(), LARGEST_BATCH.bit_length()))]

    @property
    def instance_counts(self) -> list[int]:
        return sorted({self.ordinary.instance_count, *(range(1, MOST_INSTANCES + 1) if self.limits.serving else ())})

    @property
    def delays(self) -> list[int]:
        """The queue delays. One can only help under a latency limit, since a long queue fills every batch."""
        own = self.ordinary.max_queue_delay_microseconds
        if not (self.limits.serving and self.ordinary.max_batch_size):
            return [own]
        longest = (self.limits.max_latency_ms or 0) * 1000 // 10
        return sorted({0, own, *(delay for delay in QUEUE_DELAYS_MICROSECONDS if delay <= longest)})


def lower_precisions(limits: SearchLimits, sm: int, calibration: Calibration | None) -> tuple[EnginePrecision, ...]:
    """Returns the precisions to try besides the graph's own. Their measured errors put INT8 and FP8 in order."""
    if not limits.precision:
        return ()
    recipes = calibration.recipes if calibration else {}
    errors = {name: recipe.loss.relative_error for name, recipe in recipes.items() if recipe.loss}
    quantized: list[EnginePrecision] = ["fp8", "int8"] if sm >= LEAST_SM_FOR_FP8 else ["int8"]
    return ("fp16", *sorted(quantized, key=lambda name: errors.get(name, float("inf"))))
