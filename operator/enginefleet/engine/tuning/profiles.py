"""Widens an engine's optimization profiles to a larger batch."""

from collections.abc import Sequence

from enginefleet.api.spec.build import ShapeRange
from enginefleet.engine.profiles.from_spec import ResolvedProfile


def widened(profiles: Sequence[ResolvedProfile], batch: int) -> list[ResolvedProfile]:
    """Returns the profiles of a model with dynamic batching, with this as their largest batch.

    Only those that end at the old largest batch grow. They cover the other axes of all the rest, so every batch that
    Triton forms still fits one. Their `opt` grows in proportion, since TensorRT picks its kernels for that shape.
    """
    largest = max(shapes.max[0] for profile in profiles for shapes in profile.values())

    def grown(shapes: ShapeRange) -> ShapeRange:
        if shapes.max[0] != largest:
            return shapes
        return shapes.replace(opt=[shapes.opt[0] * batch // largest, *shapes.opt[1:]], max=[batch, *shapes.max[1:]])

    return [{name: grown(shapes) for name, shapes in profile.items()} for profile in profiles]
