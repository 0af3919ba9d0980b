"""Which profile Triton's TensorRT backend runs a request on, and whether as a CUDA graph. Pure.

The rules are those of `src/instance_state.cc` in triton-inference-server/tensorrt_backend.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from enginefleet.api.interface import Interface
from enginefleet.api.spec.build import TritonOptions
from enginefleet.engine.arrays import Shapes, value_count
from enginefleet.engine.onnx.inputs.request_cases import corner_shapes
from enginefleet.engine.profiles.from_spec import ResolvedProfile, fits

_MOST_CANDIDATES, _MOST_TRIALS = 5000, 8
_GRAPH_BATCHES_WITHOUT_A_BATCHER = (2, 3, 4, 6, 8, 12, 16)


def selected_profile(shapes: Shapes, interface: Interface) -> int | None:
    """The first of those whose `opt` is nearest. The backend holds each axis of `opt` against the axis before it."""

    def distance(index: int) -> int:
        return sum(
            abs(usual - size)
            for name, shape in shapes.items()
            for usual, size in zip(
                interface.accepted_shapes[index][name].opt,
                [shape[0] if interface.max_batch_size else 1, *shape[:-1]],
                strict=True,
            )
        )

    fitting = (index for index, profile in enumerate(interface.accepted_shapes) if fits(shapes, profile))
    return min(fitting, key=distance, default=None)


def shapes_by_profile(
    interface: Interface, between: Sequence[Shapes], is_valid: Callable[[Shapes], bool]
) -> dict[int, Shapes]:
    """For each profile that Triton can be brought to select: such shapes, as near to its `opt` as were found.

    The graph takes the corners and `between`. `is_valid` says whether it takes other shapes.
    """
    profiles, found = interface.accepted_shapes, {}
    known = [*(shapes for _, shapes in corner_shapes(profiles)), *between]

    def selecting(index: int, candidates: Iterable[Shapes]) -> list[Shapes]:
        selected = (shapes for shapes in candidates if selected_profile(shapes, interface) == index)
        return sorted(selected, key=lambda shapes: _distance_from_opt(shapes, profiles[index]))

    for index, profile in enumerate(profiles):
        if ready := selecting(index, known):
            found[index] = ready[0]
            continue
        mixed = selecting(index, itertools.islice(_mixed(profile, profiles, known), _MOST_CANDIDATES))
        if valid := next(filter(is_valid, mixed[:_MOST_TRIALS]), None):
            found[index] = valid
    return found


def cuda_graph_shapes(interface: Interface, options: TritonOptions) -> list[Shapes]:
    """Each profile's `opt`, at a few batch sizes."""
    if not options.cuda_graphs:
        return []
    is_joined = interface.joining and interface.joining.enabled
    others = options.dynamic_batching.preferred_batch_sizes if is_joined else _GRAPH_BATCHES_WITHOUT_A_BATCHER
    batches = sorted({1, interface.max_batch_size, *others}) if interface.max_batch_size else [None]
    return [
        shapes
        for index, profile in enumerate(interface.accepted_shapes)
        for batch in batches
        if selected_profile(shapes := _opt_at(profile, batch), interface) == index
    ]


def timed_shapes(interface: Interface, between: Sequence[Shapes], options: TritonOptions) -> list[Shapes]:
    """The first profile's `opt`. With CUDA graphs, also the nearest shapes that differ from it in having a graph."""
    profile, graphs = interface.accepted_shapes[0], cuda_graph_shapes(interface, options)
    usual = _opt_at(profile, None)
    if not graphs:
        return [usual]
    batches = range(1, interface.max_batch_size + 1)
    candidates = [*(_opt_at(profile, batch) for batch in batches), *between, *(s for _, s in corner_shapes([profile]))]
    others = [shapes for shapes in candidates if fits(shapes, profile) and (shapes in graphs) != (usual in graphs)]
    return [usual, *sorted(others, key=lambda shapes: abs(value_count(shapes) - value_count(usual)))[:1]]


def _opt_at(profile: ResolvedProfile, batch: int | None) -> Shapes:
    return {name: [batch or shapes.opt[0], *shapes.opt[1:]] for name, shapes in profile.items()}


def _distance_from_opt(shapes: Shapes, profile: ResolvedProfile) -> float:
    pairs = (pair for name, shape in shapes.items() for pair in zip(shape, profile[name].opt, strict=True))
    return sum(abs(math.log((size + 1) / (usual + 1))) for size, usual in pairs)


def _mixed(profile: ResolvedProfile, profiles: Sequence[ResolvedProfile], known: Sequence[Shapes]) -> Iterator[Shapes]:
    """Shapes in the profile, with each axis at a size where the selection may turn, or that the graph is known to take.

    Axes that have the same size in all known shapes move together.
    """
    groups: dict[tuple[int, ...], list[tuple[str, int]]] = {}
    for name, shapes in profile.items():
        for axis in range(len(shapes.opt)):
            groups.setdefault(tuple(other[name][axis] for other in known), []).append((name, axis))
    choices = []
    for seen, places in groups.items():
        sizes = set(seen)
        for (name, axis), other in itertools.product(places, profiles):
            sizes |= {other[name].min[axis] - 1, other[name].max[axis] + 1, *other[name].opt[axis : axis + 2]}
        name, axis = places[0]
        choices.append(sorted(size for size in sizes if profile[name].min[axis] <= size <= profile[name].max[axis]))
    for chosen in itertools.product(*choices):
        size_at = {place: size for places, size in zip(groups.values(), chosen, strict=True) for place in places}
        yield {name: [size_at[name, axis] for axis in range(len(shapes.opt))] for name, shapes in profile.items()}
