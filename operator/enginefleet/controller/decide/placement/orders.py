"""The work that a node gets for a revision, beside its engines."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginefleet.api.tuning import SearchOrder


@dataclass(frozen=True)
class NodeOrders:
    calibrate: str = ""
    """The ID of the calibration to run."""
    searches: Sequence[SearchOrder] = ()
