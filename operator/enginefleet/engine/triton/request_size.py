"""Estimates how large a request to Triton's HTTP endpoint can be."""

import math
from collections.abc import Iterable

from enginefleet.api.interface import DYNAMIC, Signature, Tensor

# "-1.1754943508222875e-38, " has 25 bytes. The rest is for brackets and line breaks.
_JSON_BYTES_PER_VALUE, _JSON_ENVELOPE_BYTES = 32, 1 << 20


def largest_json_bytes(models: Iterable[Signature]) -> int:
    """Returns the JSON size of the largest request that any of the models declares. An unbounded axis counts as 1."""

    def values(model: Signature, tensor: Tensor) -> int:
        if largest := [profile[tensor.name].max for profile in model.accepted_shapes if tensor.name in profile]:
            return max(map(math.prod, largest))
        return max(model.max_batch_size, 1) * math.prod(size for size in tensor.shape if size != DYNAMIC)

    most = max((sum(values(model, tensor) for tensor in model.inputs) for model in models), default=0)
    return _JSON_ENVELOPE_BYTES + _JSON_BYTES_PER_VALUE * most
