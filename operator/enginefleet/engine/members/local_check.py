"""What an agent would refuse in a repository before it needs a GPU, for `enginefleet validate`."""

from collections.abc import Iterator
from pathlib import Path

from enginefleet.api.model import ModelSpec
from enginefleet.api.repository import MemberOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.local_check import check_graph
from enginefleet.engine.members.backends import STOCK_BACKENDS
from enginefleet.engine.members.layout import about
from enginefleet.engine.members.survey import survey
from enginefleet.engine.profiles import FieldFailure, check_samples

_NOT_FOR_TENSORRT = (Reason.UNSUPPORTED_OPERATOR, Reason.UNSUPPORTED_DATA_TYPE, Reason.UNSUPPORTED_QUANTIZATION)


def check_repository(spec: ModelSpec, path: Path) -> Iterator[str]:
    found, options = survey(path), spec.models or {}
    # What an administrator has put in any other runtime is known only in the cluster.
    backends = STOCK_BACKENDS if spec.runtimes == ["default"] else [model.backend for model in found.models]
    found.check_carried(options, backends, "NVIDIA's Triton image")
    left_out: set[str] = set()
    for graph in found.compiled(options):
        name, own = graph.model.name, options.get(graph.model.name) or MemberOptions()
        alone = spec.replace(
            build=graph.engine_options(spec.build, own), validation=graph.validation(spec.validation, own)
        )
        with about(name):
            try:
                graph.check_compilable()
                left_out.update(check_graph(alone, path / graph.file, graph.fixed_shapes))
                check_samples(graph.inputs, alone.validation)
            except Failure as failure:
                if failure.reason not in _NOT_FOR_TENSORRT:
                    raise
                message = f"{failure.message}. With `backend: onnxruntime` here, it is served as it is"
                raise FieldFailure(failure.reason, f"spec.models.{name}", message) from None
    yield from left_out
