"""Says what each precision of a spec would lose, without a GPU, for `enginefleet prepare`."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from enginefleet.api.calibration import Recipe
from enginefleet.api.model import ModelSpec
from enginefleet.api.problem import Problem
from enginefleet.api.spec.build import quantized_among
from enginefleet.diagnosis import Reason
from enginefleet.engine.onnx.accuracy.metrics.tolerance import ORDINARY_TOLERANCE
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.onnx.quantize.recipes import Progress, find_recipes, held_out_losses
from enginefleet.engine.task import MODEL_FILE

_BY_PREFERENCE = ("int8", "fp8", "fp16")  # every GPU has INT8


def preview(
    source: Path, spec: ModelSpec, samples: Path | None, scratch: Path, progress: Progress
) -> dict[str, Recipe]:
    """Returns the recipe of each precision that some GPU class may get. For `auto`, FP16 gets one without ranges."""
    asked = spec.precisions
    found = {"fp16": _in_fp16(source, spec, samples, scratch)} if "auto" in asked else {}
    if precisions := quantized_among(asked):
        found |= find_recipes(source, spec.build, spec.validation, samples, precisions, scratch, progress)
    return found


def stand_in_for_auto(recipes: Mapping[str, Recipe]) -> str | None:
    """Returns a precision that passes, or None for the graph as it is. Only a GPU can tell which is the fastest."""
    return next((precision for precision in _BY_PREFERENCE if not recipes[precision].problem), None)


def _in_fp16(source: Path, spec: ModelSpec, samples: Path | None, scratch: Path) -> Recipe:
    with TemporaryDirectory(dir=scratch) as directory:
        prepare(source, spec.build.replace(precision="fp16"), Path(directory))
        losses = held_out_losses(source, Path(directory, MODEL_FILE), spec.validation, samples, spec.build)
    losses.check_limits_apply()
    loss, fault, limit = losses.overall, losses.fault(), spec.validation.max_relative_error or ORDINARY_TOLERANCE
    if not fault and loss and loss.relative_error > limit:
        fault = f"its relative error is {loss.relative_error:g}, and the limit is {limit:g}"
    problem = Problem.of(Reason.ACCURACY_LOSS, f"FP16 loses too much: {fault}") if fault else None
    return Recipe(loss=loss, problem=problem)
