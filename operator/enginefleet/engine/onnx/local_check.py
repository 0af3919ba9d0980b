"""Finds the errors in an ONNX model that need no GPU to find, for `enginefleet validate`."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Shapes
from enginefleet.engine.onnx.graph.operator_support import plugin_nodes
from enginefleet.engine.onnx.inputs.sample_rows import distinct_rows, divide
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.prepare import analyse, decide
from enginefleet.engine.onnx.qdq.support import check_quantizable
from enginefleet.engine.profiles.class_overrides import blamed_on_override, check_covered, overridden_profiles
from enginefleet.engine.task import BuildDecisions
from enginefleet.engine.triton.batching import check_preferred_batches, largest_batch


def check_graph(spec: ModelSpec, path: Path) -> Iterator[str]:
    """Yields a note for each skipped check, and raises the Failure that an agent would report."""
    yield from skipped_checks()
    checked_decisions(spec, path)


def skipped_checks() -> list[str]:
    """Returns a note for each check that this installation cannot make."""
    return [] if find_spec("onnxruntime") else ["The profiles are checked against the graph, but not run"]


def checked_decisions(spec: ModelSpec, path: Path, fixed: Shapes | None = None) -> BuildDecisions:
    """Returns the decisions for a graph, after checking the spec and its class overrides against it."""
    with analyse(path, spec.build, fixed=fixed) as analysis:
        if spec.validation.compare_outputs and (nodes := plugin_nodes(analysis.model)):
            message = f"only a TensorRT plugin can run {nodes}, which needs validation.compareOutputs set to false"
            raise Failure(Reason.UNSUPPORTED_OPERATOR, message)
        decisions = decide(analysis, spec.build)
        if not spec.precisions.isdisjoint(QUANTIZED):  # `auto` does without them
            check_quantizable(analysis.model)
        if spec.is_calibrated and not spec.validation.samples_uri:
            inline = Sampler(analysis.model, analysis.inputs, spec.validation.samples).samples
            divide(distinct_rows(inline, analysis.inputs, rows_mix=bool(decisions.why_rows_mix)))
        for index, options in overridden_profiles(spec):
            with blamed_on_override(index):
                check_covered(decisions.profiles, decide(analysis, options).profiles)
    check_preferred_batches(largest_batch(analysis.inputs, decisions.profiles), spec.triton)
    return decisions
