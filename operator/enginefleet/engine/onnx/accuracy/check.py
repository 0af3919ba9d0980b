"""The accuracy check: the requests that an engine must answer correctly before it serves.

A wrong engine is often right on most inputs, so each group of requests looks for one kind of fault:

- the user's samples, for faults on real data;
- each profile's min, opt and max shapes and some between them, since TensorRT picks kernels by shape;
- two requests in turn, for a stale answer from a CUDA graph;
- outlier tokens and large values, for FP16 overflow;
- one row beside different neighbours, for a leak between the requests of a dynamic batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Protocol

import numpy as np

from enginefleet.api.interface import LONGEST_REASON, Interface, Measurements
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, Infer, Shapes, repeat_rows, shapes_of, value_count
from enginefleet.engine.onnx.accuracy.batch_isolation import TEST_ROWS, output_changed_by_neighbours
from enginefleet.engine.onnx.accuracy.comparator import OutputComparator, WrongOutputError
from enginefleet.engine.onnx.accuracy.stale_outputs import AlternatingRequests, two_requests
from enginefleet.engine.onnx.inputs.generator import ValueStyle
from enginefleet.engine.onnx.inputs.request_cases import outlier_requests, sample_requests
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.profiles.from_spec import ResolvedProfile, corner_shapes, fits
from enginefleet.engine.task import BuildDecisions

_MAX_REQUEST_VALUES = 2**27  # over a request's inputs; gRPC carries 2 GiB
_SMALL_ROW_VALUES = 256


class _NoAnswerError(Failure):
    """The original graph runs but gives NaN, as the variance of a single value does."""


class AnswerSource(Protocol):
    """What an engine is compared with: its original graph, or the revision that serves."""

    @property
    def is_edited(self) -> bool:
        """Whether it is the float graph that a quantized one stands for."""

    def run(self, inputs: Arrays) -> Arrays:
        """Answers one request, or raises a Failure."""


@dataclass(frozen=True)
class TritonDispatch:
    """How Triton spreads requests over an engine's profiles, CUDA graphs and instances."""

    by_profile: Mapping[int, Shapes]
    """For each profile's index, shapes for which Triton selects that profile."""
    cuda_graphs: Sequence[Shapes]
    """The shapes for which Triton captures a CUDA graph."""
    instances: int


@dataclass
class AccuracyCheck:
    """One run of the accuracy check against one engine."""

    engine: Infer
    reference: AnswerSource | None
    """The source of the expected answers, or None with `validation.compareOutputs: false`."""
    sampler: Sampler
    comparator: OutputComparator
    decisions: BuildDecisions
    interface: Interface
    trace: Callable[[Arrays, str], str]
    """Takes a request and the name of its wrong output, and returns a sentence on where the error began."""
    engine_error: type[Exception]
    """The exception that `engine` raises for a request that it refuses."""
    failures: dict[str, Failure] | None = None
    """If given, this collects the first failure of each wrong output, and the run continues."""
    dispatch: TritonDispatch | None = None
    """How Triton runs the engine, or None if it does not run under Triton."""
    few_rows: bool = False
    """Whether the engine, like the reference, gets only a few rows of a large batch."""
    style: ValueStyle = ValueStyle.SUGGESTED
    """The style of generated values that the original graph last accepted."""
    skipped: list[str] = field(default_factory=list)
    """The cases that were not checked, each with its reason."""

    def run(self, *, takes_any_shape: bool = False) -> ValueStyle:
        """Raises unless the engine passes. Returns a style of generated values that the graph accepts."""
        try:
            self._try_samples(takes_any_shape)
            self._try_planned_shapes()
        except Failure as failure:
            if failure.reason is Reason.ACCURACY_LOSS and self.dispatch and self.dispatch.cuda_graphs:
                self._try_alternating()  # a stale answer may be the cause, and has a clearer message
            raise
        with self._explaining(None):
            self.comparator.check_quantization_error("the samples" if self.sampler.samples else "generated inputs")
        self._try_alternating()
        self._try_outlier_tokens()
        self._try_large_values()
        if self.interface.joining and self.interface.joining.enabled and not self.failures:
            self._try_batch_isolation()
        return self.style

    def measurements(self) -> Measurements:
        """Returns what the status reports: the largest error, what it was measured against, and what was skipped."""
        error, gaps = self.comparator.largest_error, self.skipped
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
            self._check(label, inputs, self._reference_answer(inputs))
        for index, sample in enumerate(self.sampler.samples):
            if any(sample_requests([sample], self.decisions.profiles)):
                continue
            if takes_any_shape:
                self._check(f"sample {index}", sample, self._reference_answer(sample))
            else:
                self._skip(f"sample {index} as it is", "it fits no profile")

    def _try_planned_shapes(self) -> None:
        unanswered = []
        for index, (label, shapes) in enumerate(self._planned_shapes()):
            if index and value_count(shapes) > _MAX_REQUEST_VALUES:
                self._skip(label, "too large for one request")
            elif no_answer := self._try_shapes(label, shapes):
                if not (isinstance(no_answer, _NoAnswerError) or shapes in self.decisions.between):
                    raise no_answer
                self._skip(label, "the original graph has no answer")
                unanswered.append(no_answer)
        if unanswered and not self.comparator.has_compared:
            raise unanswered[0]

    def _planned_shapes(self) -> list[tuple[str, Shapes]]:
        """Returns the labelled shapes to try, smallest first: those fail sooner, and are cheaper to trace."""
        planned: list[tuple[str, Shapes]] = [*corner_shapes(self.decisions.profiles)]
        planned += [(f"the shapes {shapes}", shapes) for shapes in self.decisions.between]
        if self.dispatch:
            for index in range(len(self.decisions.profiles)):
                if index not in self.dispatch.by_profile:
                    self._skip(f"profile {index}", "Triton selects another one for all the shapes that were tried")
            for shapes in (*self.dispatch.by_profile.values(), *self.dispatch.cuda_graphs):
                if all(shapes != other for _, other in planned):
                    planned.append((f"the shapes {shapes}", shapes))
        return sorted(planned, key=lambda case: value_count(case[1]))

    def _try_alternating(self) -> None:
        if not self.dispatch:
            return
        for shapes in self.dispatch.cuda_graphs or [self._cheapest_shapes()]:
            if value_count(shapes) > _MAX_REQUEST_VALUES:
                continue
            requests = two_requests(self.sampler, shapes, self.style)
            try:
                alternation = AlternatingRequests(self.engine, requests, self.dispatch.instances)
            except self.engine_error:
                self._skip(f"two requests in turn at the shapes {shapes}", "the engine refuses one")
                continue
            where = f"at the shapes {shapes}" + ": turn CUDA graphs off" * bool(self.dispatch.cuda_graphs)
            if output := alternation.stale_output(self.comparator.tolerance, self.comparator.repeatable_outputs):
                raise Failure(Reason.ACCURACY_LOSS, f"output {output!r} depends on an earlier request {where}")
            if self.reference and alternation.ignores_its_inputs and (output := self._wrong_output(requests)):
                raise Failure(Reason.ACCURACY_LOSS, f"output {output!r} is the same for two different requests {where}")
            print(f"Answered two requests in turn at the shapes {shapes}")

    def _wrong_output(self, requests: Sequence[Arrays]) -> str | None:
        """Returns the name of an output that is wrong for one of these requests, if any is."""
        for inputs in requests:
            try:
                self.comparator.check(
                    "two requests in turn", inputs, self._reference_answer(inputs), self.engine, self._original
                )
            except WrongOutputError as wrong:
                return next(iter(wrong.messages))
            except Failure:  # the original graph has no answer
                continue
        return None

    @property
    def _original(self) -> Infer:
        return self.reference.run if self.reference else self.engine

    def _cheapest_shapes(self) -> Shapes:
        return _opt_shapes(cheapest_profile(self.decisions, self.decisions.profiles[0]))

    def _skip(self, label: str, why: str) -> None:
        print(f"Left out {label}: {why}")
        self.skipped.append(f"{label[0].upper()}{label[1:]}: {why}")

    def _try_shapes(self, label: str, shapes: Shapes) -> Failure | None:
        """Checks the engine at these shapes. If the original graph has no answer there, returns its failure."""
        rows = next(iter(shapes.values()))[0]
        # The CPU is far slower than the GPU. It answers a few rows, and the engine a full batch of their copies.
        repeats = self.interface.max_batch_size and rows > TEST_ROWS and value_count(shapes) > rows * _SMALL_ROW_VALUES
        distinct = {name: [TEST_ROWS, *shape[1:]] for name, shape in shapes.items()} if repeats else shapes
        no_answer = None
        for style, inputs in self.sampler.attempts(distinct):
            try:
                expected = self._reference_answer(inputs)
            except Failure as failure:
                no_answer = no_answer or failure
                continue
            if repeats and not self.few_rows:
                inputs, expected = repeat_rows(inputs, rows), expected and repeat_rows(expected, rows)
            self.style = style
            self._check(label, inputs, expected, TEST_ROWS if repeats else None)
            return None
        return no_answer

    def _try_outlier_tokens(self) -> None:
        for label, inputs in outlier_requests(self.sampler, self.decisions):
            try:
                expected = self._reference_answer(inputs)
            except Failure:
                self._skip(label, "the original graph has no answer")
            else:
                self._check(label, inputs, expected)

    def _try_large_values(self) -> None:
        """Checks for overflow at the larger scale that an input may have, such as pixels up to 255."""
        if self.sampler.samples or not self.reference:
            return
        shapes = self._cheapest_shapes()
        inputs, usual = self.sampler.generated_at(shapes, ValueStyle.LARGE), self.sampler.generated_at(shapes)
        if not (larger := [name for name in inputs if inputs[name].max(initial=0) > 9 * usual[name].max(initial=1)]):
            return
        try:
            expected = self.reference.run(inputs)
        except Failure:
            return
        if all(np.isfinite(array).all() for array in expected.values()):
            label = f"values up to {inputs[larger[0]].max():g} in {larger[0]!r} (if it never has such, give samples)"
            with self._explaining(inputs):
                self.comparator.check_roughly(label, inputs, expected, self.engine)
            print(f"Answered at {label}")

    def _try_batch_isolation(self) -> None:
        profile = max(self.decisions.profiles, key=lambda profile: next(iter(profile.values())).max[0])
        batch = next(iter(profile.values()))
        rows = min(max(TEST_ROWS, batch.min[0]), batch.max[0])
        shapes = {name: [rows, *r.opt[1:]] for name, r in cheapest_profile(self.decisions, profile).items()}
        if rows < 2:
            return
        if output := output_changed_by_neighbours(self.engine, self.sampler, shapes, self.style, self.engine_error):
            raise Failure(
                Reason.ACCURACY_LOSS,
                f"in the engine, a row of output {output!r} changes with the other rows of its batch, so dynamic"
                " batching is unsafe: set triton.dynamicBatching.enabled to false",
            )

    def _reference_answer(self, inputs: Arrays) -> Arrays | None:
        expected = self.reference.run(inputs) if self.reference else None
        for name, array in (expected or {}).items():
            if np.isnan(array).any():
                message = f"the original graph itself gives NaN in {name!r} on inputs of shapes {shapes_of(inputs)}"
                raise _NoAnswerError(Reason.INVALID_SAMPLES, message)
        return expected

    def _check(self, label: str, inputs: Arrays, expected: Arrays | None, distinct_rows: int | None = None) -> None:
        with self._explaining(inputs):
            self.comparator.check(label, inputs, expected, self.engine, self._original, distinct_rows)
        print(f"Answered at {label}")

    @contextmanager
    def _explaining(self, inputs: Arrays | None) -> Iterator[None]:
        """Adds to the message of a wrong output where its error began, and raises or collects the failure."""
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


def cheapest_profile(decisions: BuildDecisions, profile: ResolvedProfile) -> ResolvedProfile:
    """Returns the profile with `opt` set to its cheapest known shapes whose rows are larger than the minimum."""
    inside = [shapes for shapes in decisions.between if fits(shapes, profile)]
    fuller = [shapes for shapes in inside if any(shapes[name][1:] != profile[name].min[1:] for name in profile)]
    cheapest = min([_opt_shapes(profile), *fuller], key=value_count)
    return {name: shapes.replace(opt=cheapest[name]) for name, shapes in profile.items()}


def _opt_shapes(profile: ResolvedProfile) -> Shapes:
    return {name: shapes.opt for name, shapes in profile.items()}
