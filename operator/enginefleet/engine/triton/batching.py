"""Decides whether Triton may treat the first axis as a batch, and whether it may use dynamic batching."""

from collections.abc import Sequence

from enginefleet.api.interface import DYNAMIC, BatchingStatus, Interface, Tensor
from enginefleet.api.spec.build import ShapeRange, TritonOptions
from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.profiles.from_spec import ResolvedProfile


def largest_batch(tensors: Sequence[Tensor], profiles: Sequence[ResolvedProfile]) -> int:
    """Returns Triton's max_batch_size.

    It is 0 unless every tensor's first axis is dynamic, and each profile gives all inputs the same range for it.
    """
    all_dynamic = all(tensor.shape[:1] == [DYNAMIC] for tensor in tensors)
    same_range = all(len({(r.min[0], r.opt[0], r.max[0]) for r in profile.values()}) == 1 for profile in profiles)
    if not (all_dynamic and same_range):
        return 0
    batches = [_batch_range(profile) for profile in profiles]
    # A batch is never empty, so an axis that may be is something else, such as a list of boxes.
    return 0 if any(0 in sizes for sizes in batches) else max(sizes[-1] for sizes in batches)


def dynamic_batches_fit(profiles: Sequence[ResolvedProfile], max_batch_size: int) -> bool:
    """Whether every batch that Triton's dynamic batcher could form fits a profile.

    The batcher knows only max_batch_size. With profiles for "32 short or 4 long", it would combine five valid long
    requests into a batch that no profile accepts.
    """
    for profile in profiles:
        wider = [other for other in profiles if all(_covers(other[name], profile[name]) for name in profile)]
        allowed = {size for other in wider for size in _batch_range(other)}
        if not allowed.issuperset(range(_batch_range(profile).start, max_batch_size + 1)):
            return False
    return True


def dynamic_batching_status(interface: Interface, options: TritonOptions) -> BatchingStatus:
    """Returns whether dynamic batching is enabled for a graph with independent rows, and if not, why."""
    if not interface.max_batch_size:
        return BatchingStatus(enabled=False, reason="the inputs and outputs share no first axis that could be a batch")
    if not options.dynamic_batching.enabled:
        return BatchingStatus(enabled=False, reason="triton.dynamicBatching.enabled is false")
    if not dynamic_batches_fit(interface.accepted_shapes, interface.max_batch_size):
        return BatchingStatus(
            enabled=False, reason="requests that each fit a profile could make a batch that fits none"
        )
    return BatchingStatus(enabled=True)


def check_preferred_batches(max_batch_size: int, options: TritonOptions) -> None:
    """Raises a FieldFailure if a preferred batch size is above the largest batch."""
    batcher = options.dynamic_batching
    if batcher.enabled and 0 < max_batch_size < (largest := max(batcher.preferred_batch_sizes, default=0)):
        raise FieldFailure(
            Reason.INVALID_SPEC,
            "spec.triton.dynamicBatching.preferredBatchSizes",
            f"triton.dynamicBatching.preferredBatchSizes has {largest}, above the largest batch of {max_batch_size}",
        )


def _batch_range(profile: ResolvedProfile) -> range:
    shapes = next(iter(profile.values()))
    return range(shapes.min[0], shapes.max[0] + 1)


def _covers(outer: ShapeRange, inner: ShapeRange) -> bool:
    axes = range(1, len(inner.min))
    return all(outer.min[axis] <= inner.min[axis] and inner.max[axis] <= outer.max[axis] for axis in axes)
