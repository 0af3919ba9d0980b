"""Decide whether Triton may treat the first axis as a batch, and whether it may join requests."""

from collections.abc import Sequence

from enginefleet.api.build import ShapeRange
from enginefleet.api.network import DYNAMIC, Tensor
from enginefleet.engine.profiles import ResolvedProfile


def largest_batch(tensors: Sequence[Tensor], profiles: Sequence[ResolvedProfile]) -> int:
    """0 unless every input and output leads with a dynamic axis, on whose range the inputs agree."""
    leading = all(tensor.shape[:1] == [DYNAMIC] for tensor in tensors)
    agreed = all(len({(r.min[0], r.max[0]) for r in profile.values()}) == 1 for profile in profiles)
    return max(_batch_range(profile).stop - 1 for profile in profiles) if leading and agreed else 0


def joined_requests_fit(profiles: Sequence[ResolvedProfile], max_batch_size: int) -> bool:
    """Triton's batcher knows only max_batch_size.

    Given "32 short or 4 long", it would join five valid long requests into a batch that no profile takes.
    """
    for profile in profiles:
        wider = [other for other in profiles if all(_covers(other[name], profile[name]) for name in profile)]
        allowed = {size for other in wider for size in _batch_range(other)}
        if not allowed.issuperset(range(_batch_range(profile).start, max_batch_size + 1)):
            return False
    return True


def _batch_range(profile: ResolvedProfile) -> range:
    shapes = next(iter(profile.values()))
    return range(shapes.min[0], shapes.max[0] + 1)


def _covers(outer: ShapeRange, inner: ShapeRange) -> bool:
    axes = range(1, len(inner.min))
    return all(outer.min[axis] <= inner.min[axis] and inner.max[axis] <= outer.max[axis] for axis in axes)
