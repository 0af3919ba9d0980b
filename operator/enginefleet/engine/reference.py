"""The original graph on ONNX Runtime: the answer that an engine is held to."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.accuracy import relative_error
from enginefleet.engine.profiles import ResolvedProfile
from enginefleet.engine.samples import Arrays, Sampler

_SAME_ROW = 0.01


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
        scalars = {value.name for value in self._session.get_inputs() if not value.shape}
        try:
            feed = {name: array.reshape(()) if name in scalars else array for name, array in inputs.items()}
            return dict(zip(names, map(np.atleast_1d, self._session.run(names, feed)), strict=True))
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
        shapes = {name: [3, *shapes.opt[1:]] for name, shapes in profile.items()}
        # One sample repeats into equal rows, which hide any mixing. Seeded rows differ, but may not run.
        trials = [sampler.seeded_at(shapes), *([sampler.at(shapes)] if sampler.has_samples else [])]
        verdicts = []
        for inputs in trials:
            with suppress(Failure):
                verdicts.append(self._answers_rows_alike(inputs))
        return bool(verdicts) and all(verdicts)

    def _answers_rows_alike(self, inputs: Arrays) -> bool:
        together = self.run(inputs)
        for row in (slice(0, 1), slice(2, 3)):  # the ends, since mixing may run one way only
            alone = self.run({name: array[row] for name, array in inputs.items()})
            for name, rows in together.items():
                if rows.shape[:1] != (3,) or alone[name].shape != rows[row].shape:
                    return False
                if relative_error(alone[name], rows[row]) > _SAME_ROW:
                    return False
        return True
