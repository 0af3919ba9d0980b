"""`enginefleet prepare`: runs every step that precedes the compiler, without a cluster or a GPU."""

from collections.abc import Mapping
from pathlib import Path

import click

from enginefleet.api.calibration import Recipe
from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.cli.onnx_file import (
    batching_json,
    model_arguments,
    read_spec,
    report,
    require_onnx_runtime,
    require_samples,
    show_interface,
)
from enginefleet.cli.output import wrapped
from enginefleet.cli.validation.pins import check_pins
from enginefleet.cli.validation.problem import ManifestProblem, problem_of
from enginefleet.diagnosis import Failure, FieldFailure, Reason
from enginefleet.engine.task import MODEL_FILE
from enginefleet.formats import FORMATS

_ABOUT_VALIDATION = (Reason.ACCURACY_LOSS, Reason.INVALID_SAMPLES)


@click.command()
@model_arguments
@click.option(
    "--samples",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An .npz file of real inputs, in place of validation.samplesUri, for the precisions int8, fp8 and auto.",
)
def prepare(model: Path, manifest: Path | None, out: Path, as_json: bool, samples: Path | None) -> None:
    """Prepare an ONNX file for TensorRT, without a cluster or a GPU.

    As an agent would, it derives the optimization profiles, converts to FP16 or calibrates and quantizes if the
    manifest asks for it, and decides whether dynamic batching is safe. It writes the graph that TensorRT would get to
    OUT/model.onnx, and exits 1 on a problem. For `auto`, it writes the first of INT8, FP8 and FP16 that passes.
    """
    require_onnx_runtime()
    from enginefleet.engine.onnx.dry_run import dry_run
    from enginefleet.engine.onnx.quantize.preview import preview, stand_in_for_auto

    _, spec, problems = read_spec(manifest)
    interface, precision, recipes = None, None, dict[str, Recipe]()
    if spec and not problems:
        if not spec.is_calibrated:
            if samples:
                raise click.UsageError("--samples is for a manifest (-f) with the precision int8, fp8 or auto")
        else:
            require_samples(spec, samples)
        try:
            out.mkdir(parents=True, exist_ok=True)
            FORMATS["onnx"].check_spec(spec, FORMATS["onnx"].describe_local(model, spec.sha256))
            check_pins(spec, model)
            _refuse_overwriting(model, out)
            recipes = preview(model, spec, samples, out, lambda _, phase: click.echo(phase, err=True))
            _refuse_failed(recipes, spec)
            precision = stand_in_for_auto(recipes) if spec.build.precision == "auto" else spec.build.precision
            chosen = spec.replace(build=spec.build.replace(precision=precision))
            interface, decisions = dry_run(model, chosen, out, recipes.get(precision or ""))
        except Failure as failure:
            problems = [_problem(failure)]
        except OSError as error:
            raise click.ClickException(str(error)) from error
    if interface and not as_json:
        show_interface(interface)
        for name, recipe in recipes.items():
            click.echo(wrapped("", _outcome(name, recipe)))
        if chosen.build.converts_to_fp16:
            rest = "FP16" if precision == "fp16" else f"{str(precision).upper()} and FP16"
            click.echo(f"{rest}, with {len(decisions.fp32_nodes)} nodes left in FP32")
        if spec and spec.build.precision == "auto":
            click.echo(
                "In a cluster, each GPU class takes the fastest that passes. Set build.precision to write another"
            )
        click.echo(f"Wrote {out / MODEL_FILE}")
    calibrated = {"precision": precision, "recipes": {name: recipe.to_json() for name, recipe in recipes.items()}}
    report(problems, as_json, **batching_json(interface), **calibrated if recipes else {})


def _problem(failure: Failure) -> ManifestProblem:
    if failure.reason in _ABOUT_VALIDATION and not isinstance(failure, FieldFailure):
        return ManifestProblem(failure.reason.value, "spec.validation", failure.message)
    return problem_of(failure)


def _refuse_failed(recipes: Mapping[str, Recipe], spec: ModelSpec) -> None:
    """Raises the problem of a quantized precision that the spec names. `auto` only passes over one."""
    for precision in QUANTIZED:
        if precision in spec.precisions and (problem := recipes[precision].problem):
            field = "spec.validation" if problem.reason in _ABOUT_VALIDATION else "spec.build.precision"
            raise FieldFailure(Reason(problem.reason), field, problem.message)


def _outcome(precision: str, recipe: Recipe) -> str:
    if recipe.problem:
        message = recipe.problem.message
        return message if message.startswith(precision.upper()) else f"{precision.upper()} is refused: {message}"
    layers = f" in {sum(map(bool, recipe.ranges))} of {len(recipe.ranges)} layers" if recipe.ranges else ""
    return f"{precision.upper()} passes{layers}. On the held-out rows, it has {recipe.loss}"


def _refuse_overwriting(model: Path, out: Path) -> None:
    from enginefleet.engine.onnx.graph.loading import external_files, read_graph
    from enginefleet.engine.onnx.graph.weights import weights_beside

    originals = [model, *(model.parent / location for location in external_files(read_graph(model)))]
    for target in (out / MODEL_FILE, weights_beside(out / MODEL_FILE)):
        if target.exists() and any(map(target.samefile, originals)):
            raise click.BadParameter(f"{target} belongs to the model: choose another directory", param_hint="--out")
