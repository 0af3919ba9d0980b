"""What an agent would refuse in an ONNX graph before it needs a GPU, for `enginefleet validate`."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from enginefleet.api.model import ModelSpec
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.batching import check_preferred_batches, largest_batch
from enginefleet.engine.coverage import blamed_on_override, check_covered, overridden_profiles
from enginefleet.engine.operators import plugin_nodes
from enginefleet.engine.prepare import Shapes, analyse, decide


def check_graph(spec: ModelSpec, path: Path, fixed: Shapes | None = None) -> Iterator[str]:
    if not find_spec("onnxruntime"):
        yield "The profiles are checked against the graph, but not run"
    with analyse(path, spec.build, fixed=fixed) as analysis:
        if spec.validation.compare_outputs and (nodes := plugin_nodes(analysis.model)):
            message = f"only a TensorRT plugin can run {nodes}, which needs validation.compareOutputs set to false"
            raise Failure(Reason.UNSUPPORTED_OPERATOR, message)
        profiles = decide(analysis, spec.build).profiles
        for index, options in overridden_profiles(spec):
            with blamed_on_override(index):
                check_covered(profiles, decide(analysis, options).profiles)
    check_preferred_batches(largest_batch(analysis.inputs, profiles), spec.triton)
