"""The worst that the gate found in one output over all requests, and the sentences that say so."""

import math
from dataclasses import dataclass, field

from enginefleet.engine.onnx.accuracy.metrics.criteria import OutputErrors


@dataclass
class OutputStats:
    requests: int = 0
    error: float | None = None
    limit: float | None = None
    """At the request with that error."""
    shares: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("value", "slice", "decision"), 0.0))
    """How much of its limit the worst of each took."""
    own_rounding: float | None = None
    """For a quantized graph: how far it lies from the float graph, over all requests."""
    fault: str | None = None
    is_whole: bool = False
    has_tiny_values: bool = False
    rounds_of_draws: int = 0

    @property
    def is_compared(self) -> bool:
        return bool(self.requests or self.rounds_of_draws)

    def add(self, findings: OutputErrors) -> None:
        self.requests += 1
        if findings.error is not None and (self.error is None or findings.error > self.error):
            self.error, self.limit = findings.error, findings.limit
        for kind, share in self.shares.items():
            self.shares[kind] = max(share, getattr(findings, kind).share)

    def summary(self) -> list[str]:
        if self.error is None:
            return ["No answer could be measured" if self.requests else "Only checked for NaN and Inf"]
        measure = "Share of differing values" if self.is_whole else "Relative L2 error"
        parts = [f"{measure}: at most {self.error:.2g} in {self.requests} requests, with a limit of {self.limit:.2g}"]
        if not self.is_whole:
            value, slice_, decision = (
                f"{share:.0%}" if math.isfinite(share) else "all" for share in self.shares.values()
            )
            parts.append(f"The worst value, slice and decision took {value}, {slice_} and {decision} of their limits")
        if self.own_rounding is not None:
            parts.append(f"The limits leave room for the graph's own rounding of {self.own_rounding:.2g}")
        return parts
