"""Completes a spec's optimization profiles from the graph, and tests their shapes on ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.api.spec.build import EngineOptions, ShapeRange
from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.onnx.profiles.probe import ShapeProbe
from enginefleet.engine.onnx.shapes.axes import AxisKind, InputAxes
from enginefleet.engine.onnx.shapes.solver import AxisSizes, ShapeDict, SizeSolver, sizes_in, unmet_constraints
from enginefleet.engine.onnx.shapes.symbolic import name_of
from enginefleet.engine.profiles.from_spec import (
    CORNERS,
    ResolvedProfile,
    as_spec_value,
    fits,
    profile_advice,
    profile_field,
)

# Limits on the number of elements in the largest tensor. TensorRT's own limit is 2**31.
_MAX_DERIVED_ELEMENTS, _MAX_TRIED_ELEMENTS = 2**30, 2**28
# The factors by which lengths are scaled, in turn, until the graph runs.
_LONGER, _SHORTER = (1, 2, 3, 4, 7, 8, 16, 32, 64, 128, 256, 512), (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
_BISECTIONS = 10
_FRACTIONS_BETWEEN = (0.13, 0.38, 0.77)
_LONGEST_ERROR = 300


@dataclass(frozen=True)
class _Corner:
    """A profile's min, opt or max point, as the sizes of the independent axes and as the inputs' shapes."""

    sizes: AxisSizes
    shapes: ShapeDict


class ProfileDeriver:
    """Searches for profile shapes that satisfy the graph's constraints and that the graph runs on."""

    def __init__(self, axes: InputAxes, inputs: Sequence[Tensor], options: EngineOptions, probe: ShapeProbe) -> None:
        self._axes, self._inputs, self._options, self._probe = axes, inputs, options, probe
        self._solver, self._kinds = SizeSolver(axes), dict(axes.kinds)
        if options.max_batch_size:  # the user says that the first axis is the batch
            self._kinds |= {name: AxisKind.BATCH for shape in axes.shapes.values() if (name := name_of(shape[0]))}

    def complete(self, given_ranges: ResolvedProfile, index: int) -> ResolvedProfile:
        """Returns the profile with a range for every input. Raises a FieldFailure if the graph cannot run it."""
        field = profile_field(self._options, index)
        if len(given_ranges) == len(self._inputs):
            self._check(given_ranges, field)
            return given_ranges
        profile, error = self._search(given_ranges, run=True)
        if profile:
            return profile
        guess, _ = self._search(given_ranges, run=False)
        only_batches = self._options.max_batch_size and set(self._kinds.values()) == {AxisKind.BATCH}
        if guess and only_batches and not self._options.profiles:
            return guess  # nothing was left to choose, so the generated values are the problem, which samples can fix
        if any(tensor.is_dynamic and tensor.name in given_ranges for tensor in self._inputs):
            message = f"the profile cannot be completed: {error}. {self._advice()}"
            raise FieldFailure(Reason.INVALID_PROFILE, field, message)
        message = f"no profile can be derived: {error}. {self._advice()}"
        raise FieldFailure(Reason.MISSING_OPTIMIZATION_PROFILE, field, message)

    def between(self, profile: ResolvedProfile) -> Iterator[ShapeDict]:
        """Yields a few valid shapes inside the profile, with odd sizes where possible. They are not run here."""
        low, high = (sizes_in(self._axes, _shapes_at(profile, corner)) for corner in ("min", "max"))
        seen = [_shapes_at(profile, corner) for corner in CORNERS]
        for fraction in _FRACTIONS_BETWEEN:
            wanted = {name: min(int(low[name] + fraction * (high[name] - low[name])) | 1, high[name]) for name in low}
            sizes = self._solver.solve(wanted, low, {})
            if sizes and (shapes := self._solver.shapes(sizes)) not in seen and fits(shapes, profile):
                seen.append(shapes)
                yield shapes

    def _search(self, given_ranges: ResolvedProfile, run: bool) -> tuple[ResolvedProfile | None, str]:
        """Returns a complete profile, or None and the reason. With `run`, each corner must run on ONNX Runtime."""
        corners: list[_Corner] = []
        for name in CORNERS:
            floor = (
                corners[-1].sizes if corners else {n: int(kind is not AxisKind.PAST) for n, kind in self._kinds.items()}
            )
            given, failed = _shapes_at(given_ranges, name), []
            for corner in self._candidates(name, floor, given):
                if corners and not _is_within(corners[-1].shapes, corner.shapes):
                    continue
                if run and self._error_at(corner, any_values=True):
                    failed.append(corner)
                    continue
                corners.append(self._bisect(corner, failed[-1], given) if failed and name == "max" else corner)
                break
            else:
                error = self._error_at(failed[0], any_values=True) if failed else None
                return None, error or f"no {name} shapes meet all that the graph demands of its axes"
        return {
            tensor.name: ShapeRange(**{name: c.shapes[tensor.name] for name, c in zip(CORNERS, corners, strict=True)})
            for tensor in self._inputs
        }, ""

    def _bisect(self, good: _Corner, bad: _Corner, given: ShapeDict) -> _Corner:
        """Returns the largest corner between `good` and `bad` that runs, for a limit that shape inference missed."""
        for _ in range(_BISECTIONS):
            middle = {name: max(size, (size + bad.sizes[name]) // 2) for name, size in good.sizes.items()}
            sizes = self._solver.solve(middle, good.sizes, given)
            if not sizes or sizes in (good.sizes, bad.sizes):
                break
            corner = _Corner(sizes, self._solver.shapes(sizes) | given)
            good, bad = (good, corner) if self._error_at(corner, any_values=True) else (corner, bad)
        return good

    def _candidates(self, corner: str, floor: AxisSizes, given: ShapeDict) -> Iterator[_Corner]:
        """Yields the candidates for a corner, the best first. The last has the sizes of the previous corner."""
        usual, seen = {name: self._wanted_size(name, corner) for name in self._kinds}, []
        batches = {name: size for name, size in usual.items() if self._kinds[name] is AxisKind.BATCH}
        scaled = [
            {name: size if factor == 1 else max(int(size * factor), 1) for name, size in usual.items()}
            for factor in (_LONGER if corner == "min" else _SHORTER)
        ]
        one_row = dict.fromkeys(batches, 1)
        for wanted in (*(sizes | rows for rows in (batches, one_row) for sizes in scaled), floor):
            sizes = self._solver.solve(wanted, floor, given)
            if sizes is None or sizes in seen:
                continue
            if (
                wanted is floor
                or self._solver.largest_tensor(sizes) <= _MAX_DERIVED_ELEMENTS
                or not self._can_shrink(sizes, floor, given)
            ):
                seen.append(sizes)
                yield _Corner(sizes, self._solver.shapes(sizes) | given)

    def _can_shrink(self, sizes: AxisSizes, floor: AxisSizes, given: ShapeDict) -> bool:
        shortest = self._solver.solve(floor, floor, given) or sizes
        return any(shortest[name] < size for name, size in sizes.items() if self._kinds[name] is not AxisKind.BATCH)

    def _wanted_size(self, name: str, corner: str) -> int:
        kind = self._kinds[name]
        if kind is AxisKind.BATCH and corner != "min" and self._options.max_batch_size:
            return self._options.max_batch_size
        if kind is not AxisKind.BATCH and corner == "max" and (limit := self._solver.limit(name)):
            return limit
        return int(kind.value[CORNERS.index(corner)])

    def _check(self, profile: ResolvedProfile, field: str) -> None:
        """Raises a FieldFailure if the graph does not run on a profile that the spec gives in full.

        A graph that runs at no shapes at all may only need real values, so it is left to the accuracy check.
        """
        if not self._kinds:
            return
        corners = {name: _Corner(sizes_in(self._axes, shapes := _shapes_at(profile, name)), shapes) for name in CORNERS}
        for name, corner in corners.items():
            unmet = unmet_constraints(self._axes.info.constraints, corner.sizes)
            is_suspect = bool(unmet) or self._solver.shapes(corner.sizes) != corner.shapes
            error = self._error_at(corner, any_values=not is_suspect)
            if limits := [constraint for constraint in unmet if not constraint.is_equality]:
                # An unmet equality may be a broadcast, but an exceeded limit is an error even without a run.
                error = error if self._can_try(corner) else f"{limits[0].node} cannot take {corner.shapes}"
            if error and (is_suspect or self._search({}, run=True)[0]):
                message = f"the profile's {name} shapes are not for this graph: {error}. {self._advice()}"
                raise FieldFailure(Reason.INVALID_PROFILE, field, message)

    def _error_at(self, corner: _Corner, any_values: bool) -> str | None:
        """Returns ONNX Runtime's error at a corner, or None if the graph runs or cannot be tried."""
        if not self._can_try(corner):
            return None
        shapes = self._reduced_for_probe(corner).shapes
        if not (output := self._probe.error(shapes, any_values=any_values)):
            return None
        dynamic = [f"{tensor.name} {shapes[tensor.name]}" for tensor in self._inputs if tensor.is_dynamic]
        if len(output) > _LONGEST_ERROR:  # the cause comes last
            output = f"... {output[-_LONGEST_ERROR:].split(' ', 1)[-1]}"
        return f"ONNX Runtime fails on {', '.join(dynamic[:4])} with: {output}"

    def _can_try(self, corner: _Corner) -> bool:
        return (
            self._solver.largest_tensor(self._reduced_for_probe(corner).sizes) <= _MAX_TRIED_ELEMENTS
            and self._probe.is_available
        )

    def _reduced_for_probe(self, corner: _Corner) -> _Corner:
        """Returns the corner, with a batch of two if the full batch would take gigabytes."""
        if self._solver.largest_tensor(corner.sizes) <= _MAX_TRIED_ELEMENTS:
            return corner
        sizes = corner.sizes | {
            name: min(corner.sizes[name], 2) for name, k in self._kinds.items() if k is AxisKind.BATCH
        }
        before, after = self._solver.shapes(corner.sizes), self._solver.shapes(sizes)
        return _Corner(sizes, after if before == corner.shapes else corner.shapes)

    def _advice(self) -> str:
        for run, words in ((True, "that the graph runs"), (False, "to start from")):
            if profile := self._search({}, run)[0]:
                dynamic = {tensor.name: profile[tensor.name] for tensor in self._inputs if DYNAMIC in tensor.shape}
                return f"A value for build.profiles {words}: {as_spec_value(dynamic)}"
        return profile_advice(self._inputs, self._options)


def _shapes_at(profile: ResolvedProfile, corner: str) -> ShapeDict:
    return {name: getattr(shapes, corner) for name, shapes in profile.items()}


def _is_within(inner: ShapeDict, outer: ShapeDict) -> bool:
    return all(a <= b for name in inner for a, b in zip(inner[name], outer[name], strict=True))
