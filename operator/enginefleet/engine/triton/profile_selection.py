"""Predicts which profile Triton's TensorRT backend runs a request on, and whether it uses a CUDA graph.

The rules are those of `src/instance_state.cc` in triton-inference-server/tensorrt_backend.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from enginefleet.api.interface import Interface
from enginefleet.api.spec.build import TritonOptions
from enginefleet.engine.arrays import Shapes, value_count
from enginefleet.engine.profiles.from_spec import ResolvedProfile, corner_shapes, fits

_MAX_CANDIDATES, _MAX_TRIALS = 5000, 8
_GRAPH_BATCHES_WITHOUT_A_BATCHER = (2, 3, 4, 6, 8, 12, 16)


def selected_profile(shapes: Shapes, interface: Interface) -> int | None:
    """Returns the first fitting profile whose `opt` is nearest, or None if none fits.

    The backend measures the distance with the axes off by one: each axis of `opt` against the request's axis before it.
    """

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
    """Returns, for each profile that Triton can be made to select, such shapes near the profile's `opt`.

    The graph is known to take the profiles' corners and `between`. `is_valid` says whether it takes other shapes.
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
        candidates = selecting(index, itertools.islice(_candidate_shapes(profile, profiles, known), _MAX_CANDIDATES))
        if valid := next(filter(is_valid, candidates[:_MAX_TRIALS]), None):
            found[index] = valid
    return found


def cuda_graph_shapes(interface: Interface, options: TritonOptions) -> list[Shapes]:
    """Returns the shapes that get a CUDA graph: each profile's `opt`, at a few batch sizes."""
    if not options.cuda_graphs:
        return []
    is_batched = interface.joining and interface.joining.enabled
    others = options.dynamic_batching.preferred_batch_sizes if is_batched else _GRAPH_BATCHES_WITHOUT_A_BATCHER
    batches = sorted({1, interface.max_batch_size, *others}) if interface.max_batch_size else [None]
    return [
        shapes
        for index, profile in enumerate(interface.accepted_shapes)
        for batch in batches
        if selected_profile(shapes := _opt_at(profile, batch), interface) == index
    ]


def timed_shapes(interface: Interface, between: Sequence[Shapes], options: TritonOptions) -> list[Shapes]:
    """Returns the shapes to time: the first profile's `opt`.

    With CUDA graphs it adds the nearest shapes on the other side, so that one has a graph and one has none.
    """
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


def _candidate_shapes(
    profile: ResolvedProfile, profiles: Sequence[ResolvedProfile], known: Sequence[Shapes]
) -> Iterator[Shapes]:
    """Yields shapes in the profile, with each axis at a known size or at one where the selection may change.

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
