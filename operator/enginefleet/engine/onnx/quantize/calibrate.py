"""The calibration step of an ONNX model, run as a subprocess: `python -m enginefleet.engine.onnx.quantize.calibrate`.

It needs no GPU. It succeeds even if no precision passes, since each recipe carries its own problem.
"""

from pathlib import Path

from enginefleet.api.calibration import Calibration
from enginefleet.diagnosis import Failure
from enginefleet.engine.onnx.quantize.recipes import Progress, find_recipes
from enginefleet.engine.step import run_task
from enginefleet.engine.task import CALIBRATION_FILE, Task, report_progress


def calibrate(task: Task, directory: Path) -> None:
    calibration = calibration_for(task, directory)
    for precision, recipe in calibration.recipes.items():
        layers = f"{sum(map(bool, recipe.ranges))} of {len(recipe.ranges)} layers, with {recipe.loss}"
        print(f"{precision.upper()}: {recipe.problem or layers}")
    (directory / CALIBRATION_FILE).write_text(calibration.model_dump_json(by_alias=True), encoding="utf-8")


def calibration_for(task: Task, scratch: Path, progress: Progress = report_progress) -> Calibration:
    """Returns a recipe for each precision that some GPU class of the task's revision may need."""
    revision, validation = task.revision, task.revision.validation
    samples, precisions = task.samples_file if validation.samples_uri else None, revision.quantized_precisions
    recipes = find_recipes(task.graph, revision.engine, validation, samples, precisions, scratch, progress)
    return Calibration(key=revision.calibration_key, recipes=recipes)


if __name__ == "__main__":
    run_task(calibrate, Failure)
