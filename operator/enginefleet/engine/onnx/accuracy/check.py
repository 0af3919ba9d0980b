"""The accuracy gate: which requests an engine gets, and what is said when it answers one wrongly."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from textwrap import shorten

import numpy as np

from enginefleet.api.interface import LONGEST_REASON, Interface, Measurements
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, Infer, Shapes, repeat_rows, shapes_of, value_count
from enginefleet.engine.onnx.accuracy.batch_isolation import TEST_ROWS, output_changed_by_neighbours
from enginefleet.engine.onnx.accuracy.comparator import OutputComparator, WrongOutputError
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.accuracy.stale_outputs import AlternatingRequests, two_requests
from enginefleet.engine.onnx.inputs.generator import ValueStyle
from enginefleet.engine.onnx.inputs.request_cases import (
    corner_shapes,
    outlier_requests,
    sample_requests,
)
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.profiles.from_spec import ResolvedProfile, fits
from enginefleet.engine.task import Decisions

_MOST_VALUES = 2**27  # of a request's inputs; gRPC carries 2 GiB
_SMALL_ROW = 256


class _UndefinedError(Failure):
    """The graph runs, but has no answer, as a variance has none for one value."""


@dataclass(frozen=True)
class TritonDispatch:
    """How Triton deals requests out."""

    by_profile: Mapping[int, Shapes]
    """The shapes for which it selects each profile."""
    cuda_graphs: Sequence[Shapes]
    instances: int


@dataclass
class AccuracyCheck:
    engine: Infer
    reference: OnnxRuntimeSession | None
    sampler: Sampler
    comparison: OutputComparator
    decisions: Decisions
    interface: Interface
    trace: Callable[[Arrays, str], str]
    """Given the inputs and the wrong output, says where that began."""
    refusal: type[Exception]
    """What the engine raises for a request that it does not take."""
    failures: dict[str, Failure] | None = None
    """If given, it gets the first failure of each wrong output, and the run goes on."""
    dispatch: TritonDispatch | None = None
    """None where no Triton runs the engine."""
    style: ValueStyle = ValueStyle.SUGGESTED
    """Of the seeded values that the graph last took."""
    left_out: list[str] = field(default_factory=list)

    def run(self, *, takes_any_shape: bool = False) -> ValueStyle:
        """Raises unless the engine passes. Returns a style of seeded values that the graph takes."""
        try:
            self._try_samples(takes_any_shape)
            self._try_planned_shapes()
        except Failure as failure:
            if failure.reason is Reason.ACCURACY_LOSS and self.dispatch and self.dispatch.cuda_graphs:
                self._try_alternating()  # which would name the cause
            raise
        with self._traced(None):
            self.comparison.check_rounding("the samples" if self.sampler.samples else "seeded inputs")
        self._try_alternating()
        self._try_loud_rows()
        self._try_large_values()
        if self.interface.joining and self.interface.joining.enabled and not self.failures:
            self._try_neighbours()
        return self.style

    def measurements(self) -> Measurements:
        """What the run has shown, and what it has not."""
        error, gaps = self.comparison.largest_error, self.left_out
        compared_with = "The original graph, on ONNX Runtime"
        if not self.reference:
            compared_with = "Nothing"
            gaps = ["Whether the answers are right, since validation.compareOutputs is false", *gaps]
        elif self.reference.is_edited:
            compared_with = "The float graph that the quantized one stands for, on ONNX Runtime"
        return Measurements(
            relative_error=None if error is None else float(f"{error:.3g}"),
            compared_with=compared_with,
            real_samples=bool(self.sampler.samples),
            not_checked=shorten(". ".join(gaps), LONGEST_REASON) or None,
        )

    def _try_samples(self, takes_any_shape: bool) -> None:
        for label, inputs in sample_requests(self.sampler.samples, self.decisions.profiles):
            self._check(label, inputs, self._expected(inputs))
        for index, sample in enumerate(self.sampler.samples):
            if any(sample_requests([sample], self.decisions.profiles)):
                continue
            if takes_any_shape:
                self._check(f"sample {index}", sample, self._expected(sample))
            else:
                self._leave_out(f"sample {index} as it is", "it fits no profile")

    def _try_planned_shapes(self) -> None:
        refusals = []
        for index, (label, shapes) in enumerate(self._planned()):
            if index and value_count(shapes) > _MOST_VALUES:
                self._leave_out(label, "too large for one request")
            elif refusal := self._try_shapes(label, shapes):
                if not (isinstance(refusal, _UndefinedError) or shapes in self.decisions.between):
                    raise refusal
                self._leave_out(label, "the original graph has no answer")
                refusals.append(refusal)
        if refusals and not self.comparison.has_compared:
            raise refusals[0]

    def _planned(self) -> list[tuple[str, Shapes]]:
        """Small requests first: they fail sooner, and are cheaper to trace."""
        planned = [*corner_shapes(self.decisions.profiles), *((f"the shapes {s}", s) for s in self.decisions.between)]
        if self.dispatch:
            for index in range(len(self.decisions.profiles)):
                if index not in self.dispatch.by_profile:
                    self._leave_out(f"profile {index}", "Triton selects another one for all the shapes that were tried")
            for shapes in (*self.dispatch.by_profile.values(), *self.dispatch.cuda_graphs):
                if all(shapes != other for _, other in planned):
                    planned.append((f"the shapes {shapes}", shapes))
        return sorted(planned, key=lambda case: value_count(case[1]))

    def _try_alternating(self) -> None:
        if not self.dispatch:
            return
        modest = _usual(cheapest_profile(self.decisions, self.decisions.profiles[0]))
        for shapes in self.dispatch.cuda_graphs or [modest]:
            if value_count(shapes) > _MOST_VALUES:
                continue
            requests = two_requests(self.sampler, shapes, self.style)
            try:
                alternation = AlternatingRequests(self.engine, requests, self.dispatch.instances)
            except self.refusal:
                self._leave_out(f"two requests in turn at the shapes {shapes}", "the engine refuses one")
                continue
            where = f"at the shapes {shapes}" + ": turn CUDA graphs off" * bool(self.dispatch.cuda_graphs)
            if output := alternation.stale_output(self.comparison.tolerance, self.comparison.repeatable_outputs):
                raise Failure(Reason.ACCURACY_LOSS, f"output {output!r} depends on an earlier request {where}")
            if self.reference and alternation.ignores_its_inputs and (output := self._wrong_output(requests)):
                raise Failure(Reason.ACCURACY_LOSS, f"output {output!r} is the same for two different requests {where}")
            print(f"Answered two requests in turn at the shapes {shapes}")

    def _wrong_output(self, requests: Sequence[Arrays]) -> str | None:
        for inputs in requests:
            try:
                self.comparison.check(
                    "two requests in turn", inputs, self._expected(inputs), self.engine, self._original
                )
            except WrongOutputError as wrong:
                return next(iter(wrong.messages))
            except Failure:  # the original graph has no answer
                continue
        return None

    @property
    def _original(self) -> Infer:
        return self.reference.run if self.reference else self.engine

    def _leave_out(self, label: str, why: str) -> None:
        print(f"Left out {label}: {why}")
        self.left_out.append(f"{label[0].upper()}{label[1:]}: {why}")

    def _try_shapes(self, label: str, shapes: Shapes) -> Failure | None:
        """Returns why not, if the original graph has no answer at these shapes."""
        rows = next(iter(shapes.values()))[0]
        # The CPU is far slower than the GPU. It answers a few rows, and the engine a full batch of their copies.
        repeats = self.interface.max_batch_size and rows > TEST_ROWS and value_count(shapes) > rows * _SMALL_ROW
        distinct = {name: [TEST_ROWS, *shape[1:]] for name, shape in shapes.items()} if repeats else shapes
        refusal = None
        for style, inputs in self.sampler.attempts(distinct):
            try:
                expected = self._expected(inputs)
            except Failure as failure:
                refusal = refusal or failure
                continue
            if repeats:
                inputs, expected = repeat_rows(inputs, rows), expected and repeat_rows(expected, rows)
            self.style = style
            self._check(label, inputs, expected, TEST_ROWS if repeats else None)
            return None
        return refusal

    def _try_loud_rows(self) -> None:
        for label, inputs in outlier_requests(self.sampler, self.decisions):
            try:
                expected = self._expected(inputs)
            except Failure:
                self._leave_out(label, "the original graph has no answer")
            else:
                self._check(label, inputs, expected)

    def _try_large_values(self) -> None:
        if self.sampler.samples or not self.reference:
            return
        shapes = _usual(cheapest_profile(self.decisions, self.decisions.profiles[0]))
        inputs, usual = self.sampler.seeded_at(shapes, ValueStyle.LARGE), self.sampler.seeded_at(shapes)
        if not (larger := [name for name in inputs if inputs[name].max(initial=0) > 9 * usual[name].max(initial=1)]):
            return
        try:
            expected = self.reference.run(inputs)
        except Failure:
            return
        if all(np.isfinite(array).all() for array in expected.values()):
            label = f"values up to {inputs[larger[0]].max():g} in {larger[0]!r} (if it never has such, give samples)"
            with self._traced(inputs):
                self.comparison.check_roughly(label, inputs, expected, self.engine)
            print(f"Answered at {label}")

    def _try_neighbours(self) -> None:
        profile = max(self.decisions.profiles, key=lambda profile: next(iter(profile.values())).max[0])
        batch = next(iter(profile.values()))
        rows = min(max(TEST_ROWS, batch.min[0]), batch.max[0])
        shapes = {name: [rows, *r.opt[1:]] for name, r in cheapest_profile(self.decisions, profile).items()}
        if rows < 2:
            return
        if output := output_changed_by_neighbours(self.engine, self.sampler, shapes, self.style, self.refusal):
            raise Failure(
                Reason.ACCURACY_LOSS,
                f"in the engine, a row of output {output!r} changes with the other rows of its batch, so requests"
                " must not be joined: set triton.dynamicBatching.enabled to false",
            )

    def _expected(self, inputs: Arrays) -> Arrays | None:
        expected = self.reference.run(inputs) if self.reference else None
        for name, array in (expected or {}).items():
            if np.isnan(array).any():
                message = f"the original graph itself gives NaN in {name!r} on inputs of shapes {shapes_of(inputs)}"
                raise _UndefinedError(Reason.INVALID_SAMPLES, message)
        return expected

    def _check(self, label: str, inputs: Arrays, expected: Arrays | None, distinct_rows: int | None = None) -> None:
        with self._traced(inputs):
            self.comparison.check(label, inputs, expected, self.engine, self._original, distinct_rows)
        print(f"Answered at {label}")

    @contextmanager
    def _traced(self, inputs: Arrays | None) -> Iterator[None]:
        try:
            yield
        except WrongOutputError as wrong:
            for output, message in wrong.messages.items():
                if output in (self.failures or ()):
                    continue
                failure = Failure(
                    wrong.reason, ". ".join(filter(None, [message, self.trace(inputs, output) if inputs else None]))
                )
                if self.failures is None:
                    raise failure from None
                self.failures[output] = failure


def cheapest_profile(decisions: Decisions, profile: ResolvedProfile) -> ResolvedProfile:
    """The profile, with the cheapest shapes whose rows are more than the bare minimum as its usual ones."""
    inside = [shapes for shapes in decisions.between if fits(shapes, profile)]
    fuller = [shapes for shapes in inside if any(shapes[name][1:] != profile[name].min[1:] for name in profile)]
    modest = min([_usual(profile), *fuller], key=value_count)
    return {name: shapes.replace(opt=modest[name]) for name, shapes in profile.items()}


def _usual(profile: ResolvedProfile) -> Shapes:
    return {name: shapes.opt for name, shapes in profile.items()}
