"""The original graph on ONNX Runtime: the answer that an engine is held to."""

from pathlib import Path

import onnxruntime

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.accuracy import relative_error
from enginefleet.engine.profiles import ResolvedProfile
from enginefleet.engine.samples import Arrays, Sampler

_SAME_ROW = 0.05


class Reference:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        # Spinning threads and an arena kept at its peak would take from the pods on this node.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            raise Failure(
                Reason.INVALID_SPEC,
                f"ONNX Runtime cannot load this graph, so set validation.compareOutputs to false: {error}",
            ) from error

    def run(self, inputs: Arrays) -> Arrays:
        names = [output.name for output in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(names, inputs), strict=True))
        except Exception as error:
            shapes = {name: list(array.shape) for name, array in inputs.items()}
            raise Failure(
                Reason.INVALID_SAMPLES,
                f"the original graph itself fails on inputs of shapes {shapes}: {error}",
            ) from error

    def treats_rows_apart(self, sampler: Sampler, profile: ResolvedProfile) -> bool:
        """Whether the first axis is a batch in fact: a row's answer is the same alone as in company.

        A dynamic first axis may also be time or a list of boxes, and batching that would mix users' requests.
        """
        inputs = sampler.at({name: [3, *shapes.opt[1:]] for name, shapes in profile.items()})
        try:
            together = self.run(inputs)
            alone = self.run({name: array[1:2] for name, array in inputs.items()})
        except Failure:
            return False
        return all(
            len(rows) == 3
            and alone[name].shape == rows[1:2].shape
            and not relative_error(alone[name], rows[1:2]) > _SAME_ROW
            for name, rows in together.items()
        )
