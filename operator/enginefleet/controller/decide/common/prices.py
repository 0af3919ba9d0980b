"""The hourly price of a GPU, from the chart's `gpuPrices` and its node's label."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


def price_of_label(value: str | None) -> float | None:
    """Returns the price in a node's label, or None if it is no number of at least 0."""
    try:
        price = float(value or "")
    except ValueError:
        return None
    return price if 0 <= price < math.inf else None


@dataclass(frozen=True)
class Prices:
    by_class: Mapping[str, float]

    def of(self, gpu_class: str, label: str | None = None) -> float:
        """Returns one GPU's price. A class without one costs as much as the dearest, so that it attracts no pods."""
        if (own := price_of_label(label)) is not None:
            return own
        return self.by_class.get(gpu_class, max(self.by_class.values(), default=1))
