"""The worst errors of one output over all requests, and their summary for the status."""

import math
from dataclasses import dataclass, field

from enginefleet.engine.onnx.accuracy.metrics.criteria import OutputErrors


@dataclass
class OutputStats:
    """What the accuracy check has measured of one output so far."""

    requests: int = 0
    error: float | None = None
    """The largest overall error: relative L2, or for integers the share of differing values."""
    limit: float | None = None
    """The limit that applied to the request with that error."""
    shares: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("value", "slice", "decision"), 0.0))
    """For the worst value, slice and decision, the share of its limit that it used."""
    quantization_error: float | None = None
    """For a quantized graph, its own distance from the float graph, over all requests."""
    fault: str | None = None
    """The message of the first failure."""
    is_integer: bool = False
    has_tiny_values: bool = False
    rounds_of_draws: int = 0
    """For a random output, the number of requests whose distribution was compared."""

    @property
    def is_compared(self) -> bool:
        return bool(self.requests or self.rounds_of_draws)

    def add(self, errors: OutputErrors) -> None:
        self.requests += 1
        if errors.error is not None and (self.error is None or errors.error > self.error):
            self.error, self.limit = errors.error, errors.limit
        for kind, share in self.shares.items():
            self.shares[kind] = max(share, getattr(errors, kind).share)

    def summary(self) -> list[str]:
        if self.error is None:
            return ["No answer could be measured" if self.requests else "Only checked for NaN and Inf"]
        measure = "Share of differing values" if self.is_integer else "Relative L2 error"
        parts = [f"{measure}: at most {self.error:.2g} in {self.requests} requests, with a limit of {self.limit:.2g}"]
        if not self.is_integer:
            value, slice_, decision = (
                f"{share:.0%}" if math.isfinite(share) else "all" for share in self.shares.values()
            )
            parts.append(f"The worst value, slice and decision took {value}, {slice_} and {decision} of their limits")
        if self.quantization_error is not None:
            parts.append(f"The limits leave room for the graph's own rounding of {self.quantization_error:.2g}")
        return parts
