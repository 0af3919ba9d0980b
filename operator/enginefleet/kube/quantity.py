"""Converts Kubernetes quantities, such as 500m and 1Gi, to and from whole thousandths."""

import math
from collections.abc import Mapping

from kubernetes.utils import parse_quantity

Amounts = Mapping[str, int]

_LARGEST = 2**63  # where the API server caps them


def millis(quantity: object) -> int | None:
    """Returns the quantity in thousandths, or None if it is invalid."""
    try:
        return math.ceil(max(min(parse_quantity(quantity), _LARGEST), -_LARGEST) * 1000)
    except (ValueError, ArithmeticError):
        return None


def amounts(quantities: Mapping[str, object] | None) -> dict[str, int]:
    return {name: value for name, text in (quantities or {}).items() if (value := millis(text)) is not None}


def format_quantity(thousandths: int) -> str:
    if thousandths % 1000:
        return f"{thousandths}m"
    whole = thousandths // 1000
    return f"{whole >> 20}Mi" if whole and whole % (1 << 20) == 0 else str(whole)
