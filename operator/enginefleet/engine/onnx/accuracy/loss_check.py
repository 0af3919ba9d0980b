"""The part of a verification that measures the engine's loss over the rows of the samples.

An engine that was quantized by a recipe is judged on the held-out rows. Any other is measured on all rows, if
`validation` sets a limit for that.
"""

from collections.abc import Mapping, Sequence

import onnx

from enginefleet.api.calibration import Loss
from enginefleet.api.interface import LONGEST_REASON, Measurements, Tensor
from enginefleet.api.spec.build import Validation
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, Infer
from enginefleet.engine.onnx.accuracy.loss import LossMeter
from enginefleet.engine.onnx.inputs.sample_rows import as_requests, distinct_rows, divide
from enginefleet.engine.task import BuildDecisions


class LossCheck:
    def __init__(
        self,
        model: onnx.ModelProto,
        validation: Validation,
        samples: Sequence[Arrays],
        inputs: Sequence[Tensor],
        *,
        is_quantized: bool,
    ) -> None:
        """`model` is the original graph."""
        self._samples, self._inputs, self._is_quantized = samples, inputs, is_quantized
        is_needed = is_quantized or validation.limits_loss
        self._meter = LossMeter(model, validation, is_quantized=is_quantized) if is_needed else None
        self._rows = ""
        self._loss: Loss | None = None
        self.faults: dict[str, str] = {}
        """After `run`, why each output failed."""

    def run(self, engine: Infer, original: Infer | None, decisions: BuildDecisions) -> None:
        """Raises unless the engine is within the limits."""
        if not self._meter:
            return
        if not (original and self._samples):  # in a repository, the spec's samples may all be for other models
            message = (
                "validation.minCosine and minTopClassAgreement are measured on samples, and none has this model's"
                " inputs. In a repository, give the model its own settings under models.<name>.validation"
            )
            raise Failure(Reason.INVALID_SAMPLES, message)
        rows_mix = bool(decisions.why_rows_mix)
        rows = distinct_rows(self._samples, self._inputs, rows_mix=rows_mix)
        rows = divide(rows).held_out if self._is_quantized else rows
        self._rows = f"{len(rows)} {'held-out ' * self._is_quantized}row{'s' * (len(rows) != 1)} of the samples"
        losses = self._meter.measure(as_requests(rows, decisions.profiles, rows_mix=rows_mix), original, engine)
        losses.check_limits_apply()
        self._loss, self.faults = losses.overall, losses.faults()
        if fault := losses.fault():
            figures = f". Over all outputs, it has {losses.overall}" if losses.overall else ""
            raise Failure(Reason.ACCURACY_LOSS, f"on {self._rows}, {fault}{figures}")
        print(f"On {self._rows}: {losses.overall}")

    def descriptions(self, ordinary: Mapping[str, str]) -> dict[str, str]:
        """Adds to the accuracy check's description of each output what else it was held to."""
        if not self._rows:
            return dict(ordinary)
        start = f"Held to validation's limits on {self._rows}. In the other requests: "
        return {name: f"{start}{text}"[:LONGEST_REASON] for name, text in ordinary.items()}

    def added_to(self, measurements: Measurements) -> Measurements:
        """Returns the accuracy check's measurements with the loss, if `run` has measured one."""
        if not (loss := self._loss):
            return measurements
        if not self._is_quantized:
            return measurements.replace(cosine=loss.cosine, top_class_agreement=loss.top_class_agreement)
        return measurements.replace(**dict(loss), compared_with=f"{measurements.compared_with}, for {self._rows}")
