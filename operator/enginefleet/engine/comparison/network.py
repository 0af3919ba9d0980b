"""Compares one network of a canary with the serving revision's, by the requests and the measure of `compare`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from enginefleet.api.difference import Difference
from enginefleet.api.interface import Interface
from enginefleet.api.spec.build import ShapeRange
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, Infer, shapes_of
from enginefleet.engine.comparison.runners import Runner, running
from enginefleet.engine.comparison.worst import WorstDifference
from enginefleet.engine.onnx.accuracy.batch_isolation import TEST_ROWS
from enginefleet.engine.onnx.accuracy.check import AccuracyCheck
from enginefleet.engine.onnx.accuracy.comparator import OutputComparator
from enginefleet.engine.onnx.accuracy.metrics.tolerance import computes_in_fp16, default_tolerance
from enginefleet.engine.onnx.file_comparison import RequestError
from enginefleet.engine.onnx.graph.loading import read_inlined
from enginefleet.engine.onnx.inputs.sample_files import read_sample_file
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.profiles.from_spec import ResolvedProfile, fits
from enginefleet.engine.task import BuildDecisions, Task
from enginefleet.engine.triton.batching import largest_batch


def compare_network(canary: Task, baseline: Task, directory: Path) -> Difference:
    """Sends both networks the same requests. They are the canary's validation samples, if it has any."""
    with running(canary, baseline, directory) as (new, old):
        if lost := [name for name in old.outputs if name not in new.outputs]:
            return Difference(mismatch=f"the canary has no output {lost[0]!r}", output=lost[0])
        if not (profiles := _common_profiles(new.decisions.profiles, old.decisions.profiles)):
            return Difference(not_compared="no request fits the inputs and shapes of both releases")
        between = [shapes for shapes in old.decisions.between if any(fits(shapes, profile) for profile in profiles)]
        return _measure(canary, baseline, new, old, BuildDecisions(profiles=profiles, between=between))


def _measure(canary: Task, baseline: Task, new: Runner, old: Runner, decisions: BuildDecisions) -> Difference:
    validation, graph = canary.revision.validation, read_inlined(baseline.graph)
    from_file = read_sample_file(canary.samples_file, new.inputs) if validation.samples_uri else []
    sampler = Sampler(graph, new.inputs, validation.samples, from_file)
    both = [(graph, baseline.revision.engine), (read_inlined(canary.graph), canary.revision.engine)]
    # The tolerance decides only what counts as a near tie. The operator applies the limit.
    tolerance = validation.max_relative_error or max(default_tolerance(*each) for each in both)
    worst, in_fp16 = WorstDifference(), any(computes_in_fp16(*each) for each in both)
    comparator = OutputComparator(baseline.graph, graph, tolerance, in_fp16=in_fp16, on_compared=worst.add_output)
    del graph, both

    def answer(inputs: Arrays) -> Arrays:
        return {name: values for name, values in new.infer(inputs).items() if name in old.outputs}

    takes_few_rows = all(shapes.min[0] <= TEST_ROWS for profile in decisions.profiles for shapes in profile.values())
    has_rows = not (new.decisions.why_rows_mix or old.decisions.why_rows_mix)
    batch = largest_batch(new.inputs, decisions.profiles) if has_rows and takes_few_rows else 0
    interface = Interface(inputs=new.inputs, outputs=[], max_batch_size=batch)
    reference, gap = _Baseline(old.infer), None
    check = AccuracyCheck(
        answer, reference, sampler, comparator, decisions, interface, lambda *_: "", RequestError, {}, few_rows=True
    )
    try:
        check.run()
    except RequestError as error:
        worst.add(Difference(mismatch=f"the canary {error.message.removeprefix('it ')}"))
    except Failure as failure:
        gap = failure.message

    random = {name: stats for name, stats in comparator.stats.items() if name not in comparator.repeatable_outputs}
    for name, stats in random.items():
        if stats.fault or stats.is_compared:
            worst.add(Difference(mismatch=stats.fault, output=name) if stats.fault else Difference(relative_error=0))
    if worst.found.smallest_limit is None:
        return Difference(not_compared=_reworded(gap) or "no request gave an answer to compare")
    return worst.found.revised(
        mismatch=_reworded(worst.found.mismatch), real_samples=bool(sampler.samples), not_compared=_reworded(gap)
    )


@dataclass(frozen=True)
class _Baseline:
    """The serving revision, in the place of the accuracy check's reference."""

    infer: Infer
    is_edited: bool = False

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return self.infer(inputs)
        except RequestError:  # it must not read as the canary's
            message = f"the serving release fails on inputs of shapes {shapes_of(inputs)}"
            raise Failure(Reason.INVALID_SAMPLES, message) from None


def _reworded(message: str | None) -> str | None:
    """Adapts a message of the accuracy check, whose reference is the original graph."""
    return message and re.sub(r"the original( graph)?", "the serving release", message)


def _common_profiles(ours: Sequence[ResolvedProfile], theirs: Sequence[ResolvedProfile]) -> list[ResolvedProfile]:
    """Returns the ranges of shapes that both accept."""
    found: list[ResolvedProfile] = []
    for one, other in product(ours, theirs):
        shared = {name: overlap for name in one.keys() & other.keys() if (overlap := _overlap(one[name], other[name]))}
        if one.keys() == other.keys() == shared.keys() and shared not in found:
            found.append({name: shared[name] for name in other})
    return found


def _overlap(one: ShapeRange, other: ShapeRange) -> ShapeRange | None:
    if len(one.min) != len(other.min):
        return None
    low, high = np.maximum(one.min, other.min), np.minimum(one.max, other.max)
    if (low > high).any():
        return None
    return ShapeRange(min=low.tolist(), opt=np.clip(other.opt, low, high).tolist(), max=high.tolist())
