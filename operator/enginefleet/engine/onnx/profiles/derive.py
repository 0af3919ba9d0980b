"""Complete a spec's profiles from the graph, and try every corner on ONNX Runtime."""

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

# In values of the largest tensor. TensorRT's own limit is 2**31.
_LARGEST_DERIVED, _LARGEST_TRIED = 2**30, 2**28
# What the lengths are multiplied by, in turn, while a corner does not run.
_LONGER, _SHORTER = (1, 2, 3, 4, 7, 8, 16, 32, 64, 128, 256, 512), (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
_BISECTIONS = 10
_BETWEEN = (0.13, 0.38, 0.77)
_LONGEST_COMPLAINT = 300


@dataclass(frozen=True)
class _Corner:
    sizes: AxisSizes
    shapes: ShapeDict


class ProfileDeriver:
    def __init__(self, axes: InputAxes, inputs: Sequence[Tensor], options: EngineOptions, probe: ShapeProbe) -> None:
        self._axes, self._inputs, self._options, self._probe = axes, inputs, options, probe
        self._solver, self._kinds = SizeSolver(axes), dict(axes.kinds)
        if options.max_batch_size:  # the user says that the first axis is the batch
            self._kinds |= {name: AxisKind.BATCH for shape in axes.shapes.values() if (name := name_of(shape[0]))}

    def complete(self, written: ResolvedProfile, index: int) -> ResolvedProfile:
        field = profile_field(self._options, index)
        if len(written) == len(self._inputs):
            self._check(written, field)
            return written
        profile, fault = self._search(written, confirm=True)
        if profile:
            return profile
        guess, _ = self._search(written, confirm=False)
        only_batches = self._options.max_batch_size and set(self._kinds.values()) == {AxisKind.BATCH}
        if guess and only_batches and not self._options.profiles:
            return guess  # nothing was left to choose, so the values are at fault, which samples can mend
        if any(tensor.is_dynamic and tensor.name in written for tensor in self._inputs):
            message = f"the profile cannot be completed: {fault}. {self._advice()}"
            raise FieldFailure(Reason.INVALID_PROFILE, field, message)
        message = f"no profile can be derived: {fault}. {self._advice()}"
        raise FieldFailure(Reason.MISSING_OPTIMIZATION_PROFILE, field, message)

    def between(self, profile: ResolvedProfile) -> Iterator[ShapeDict]:
        """Odd shapes inside the profile. They are not tried here."""
        low, high = (sizes_in(self._axes, _corner(profile, corner)) for corner in ("min", "max"))
        seen = [_corner(profile, corner) for corner in CORNERS]
        for share in _BETWEEN:
            wanted = {name: min(int(low[name] + share * (high[name] - low[name])) | 1, high[name]) for name in low}
            sizes = self._solver.solve(wanted, low, {})
            if sizes and (shapes := self._solver.shapes(sizes)) not in seen and fits(shapes, profile):
                seen.append(shapes)
                yield shapes

    def _search(self, written: ResolvedProfile, confirm: bool) -> tuple[ResolvedProfile | None, str]:
        corners: list[_Corner] = []
        for name in CORNERS:
            floor = (
                corners[-1].sizes if corners else {n: int(kind is not AxisKind.PAST) for n, kind in self._kinds.items()}
            )
            given, failed = _corner(written, name), []
            for corner in self._candidates(name, floor, given):
                if corners and not _is_within(corners[-1].shapes, corner.shapes):
                    continue
                if confirm and self._fault(corner, any_values=True):
                    failed.append(corner)
                    continue
                corners.append(self._largest(corner, failed[-1], given) if failed and name == "max" else corner)
                break
            else:
                fault = self._fault(failed[0], any_values=True) if failed else None
                return None, fault or f"no {name} shapes meet all that the graph demands of its axes"
        return {
            tensor.name: ShapeRange(**{name: c.shapes[tensor.name] for name, c in zip(CORNERS, corners, strict=True)})
            for tensor in self._inputs
        }, ""

    def _largest(self, good: _Corner, bad: _Corner, given: ShapeDict) -> _Corner:
        """Bisects for a limit that the analysis did not see."""
        for _ in range(_BISECTIONS):
            middle = {name: max(size, (size + bad.sizes[name]) // 2) for name, size in good.sizes.items()}
            sizes = self._solver.solve(middle, good.sizes, given)
            if not sizes or sizes in (good.sizes, bad.sizes):
                break
            corner = _Corner(sizes, self._solver.shapes(sizes) | given)
            good, bad = (good, corner) if self._fault(corner, any_values=True) else (corner, bad)
        return good

    def _candidates(self, corner: str, floor: AxisSizes, given: ShapeDict) -> Iterator[_Corner]:
        """The best first. The last is the corner before."""
        usual, seen = {name: self._wanted(name, corner) for name in self._kinds}, []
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
                or self._solver.largest_tensor(sizes) <= _LARGEST_DERIVED
                or not self._can_shrink(sizes, floor, given)
            ):
                seen.append(sizes)
                yield _Corner(sizes, self._solver.shapes(sizes) | given)

    def _can_shrink(self, sizes: AxisSizes, floor: AxisSizes, given: ShapeDict) -> bool:
        shortest = self._solver.solve(floor, floor, given) or sizes
        return any(shortest[name] < size for name, size in sizes.items() if self._kinds[name] is not AxisKind.BATCH)

    def _wanted(self, name: str, corner: str) -> int:
        kind = self._kinds[name]
        if kind is AxisKind.BATCH and corner != "min" and self._options.max_batch_size:
            return self._options.max_batch_size
        if kind is not AxisKind.BATCH and corner == "max" and (limit := self._solver.limit(name)):
            return limit
        return int(kind.value[CORNERS.index(corner)])

    def _check(self, profile: ResolvedProfile, field: str) -> None:
        """A graph that runs at no shapes at all may only need real values, which is for the accuracy gate to find."""
        if not self._kinds:
            return
        corners = {name: _Corner(sizes_in(self._axes, shapes := _corner(profile, name)), shapes) for name in CORNERS}
        for name, corner in corners.items():
            unmet = unmet_constraints(self._axes.info.constraints, corner.sizes)
            is_suspect = bool(unmet) or self._solver.shapes(corner.sizes) != corner.shapes
            fault = self._fault(corner, any_values=not is_suspect)
            if limits := [constraint for constraint in unmet if not constraint.is_equality]:
                # An unmet equality may be a broadcast. A limit is certain enough where the graph cannot be run.
                fault = fault if self._can_try(corner) else f"{limits[0].node} cannot take {corner.shapes}"
            if fault and (is_suspect or self._search({}, confirm=True)[0]):
                message = f"the profile's {name} shapes are not for this graph: {fault}. {self._advice()}"
                raise FieldFailure(Reason.INVALID_PROFILE, field, message)

    def _fault(self, corner: _Corner, any_values: bool) -> str | None:
        if not self._can_try(corner):
            return None
        shapes = self._affordable(corner).shapes
        if not (complaint := self._probe.fault(shapes, any_values=any_values)):
            return None
        dynamic = [f"{tensor.name} {shapes[tensor.name]}" for tensor in self._inputs if tensor.is_dynamic]
        return f"ONNX Runtime fails on {', '.join(dynamic[:4])} with: {complaint[-_LONGEST_COMPLAINT:]}"

    def _can_try(self, corner: _Corner) -> bool:
        return self._solver.largest_tensor(self._affordable(corner).sizes) <= _LARGEST_TRIED and self._probe.is_possible

    def _affordable(self, corner: _Corner) -> _Corner:
        """With two rows, where all of them would take gigabytes."""
        if self._solver.largest_tensor(corner.sizes) <= _LARGEST_TRIED:
            return corner
        sizes = corner.sizes | {
            name: min(corner.sizes[name], 2) for name, k in self._kinds.items() if k is AxisKind.BATCH
        }
        before, after = self._solver.shapes(corner.sizes), self._solver.shapes(sizes)
        return _Corner(sizes, after if before == corner.shapes else corner.shapes)

    def _advice(self) -> str:
        for confirm, words in ((True, "that the graph runs"), (False, "to start from")):
            if profile := self._search({}, confirm)[0]:
                dynamic = {tensor.name: profile[tensor.name] for tensor in self._inputs if DYNAMIC in tensor.shape}
                return f"A value for build.profiles {words}: {as_spec_value(dynamic)}"
        return profile_advice(self._inputs, self._options)


def _corner(profile: ResolvedProfile, corner: str) -> ShapeDict:
    return {name: getattr(shapes, corner) for name, shapes in profile.items()}


def _is_within(inner: ShapeDict, outer: ShapeDict) -> bool:
    return all(a <= b for name in inner for a, b in zip(inner[name], outer[name], strict=True))
