"""`enginefleet compare`: runs the accuracy check on two ONNX files, without a cluster or a GPU."""

import io
import math
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from enginefleet.api.schema import Json
from enginefleet.cli.onnx_file import MANIFEST_FILE, read_spec, report, require_onnx_runtime, require_samples
from enginefleet.cli.output import output_option, wrapped
from enginefleet.cli.validation.problem import ManifestProblem
from enginefleet.diagnosis import Failure

if TYPE_CHECKING:
    from enginefleet.engine.onnx.file_comparison import FileComparison

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("original", type=_FILE)
@click.argument("other", type=_FILE)
@click.option("--samples", type=_FILE, help="An .npz file of real inputs. Without it, inputs are generated.")
@click.option(
    "--max-relative-error",
    type=float,
    help="The limit on an output's relative error, as in validation.maxRelativeError.",
)
@click.option(
    "--filename",
    "-f",
    "manifest",
    type=MANIFEST_FILE,
    help="A manifest with one InferenceModel, or `-`, whose profiles and validation settings apply.",
)
@output_option
def compare(
    original: Path,
    other: Path,
    samples: Path | None,
    max_relative_error: float | None,
    manifest: Path | None,
    as_json: bool,
) -> None:
    """Check the accuracy of one ONNX file against another, on the CPU.

    OTHER, such as a quantized or FP16 copy, gets the accuracy check that an engine of ORIGINAL would get. Prints each
    output's error, and exits 1 if OTHER fails.
    """
    if max_relative_error is not None and not 0 < max_relative_error < math.inf:
        raise click.BadParameter("it must be a number above 0", param_hint="--max-relative-error")
    require_onnx_runtime()
    from enginefleet.engine.onnx.file_comparison import compare_files

    _, spec, problems = read_spec(manifest)
    comparison = None
    if spec and not problems:
        require_samples(spec, samples)
        if max_relative_error:
            spec = spec.replace(validation=spec.validation.replace(max_relative_error=max_relative_error))
        try:
            with redirect_stdout(io.StringIO()):  # the accuracy check logs each request
                comparison = compare_files(original, other, spec, samples)
            problems = list(map(_problem, comparison.failures))
        except Failure as failure:
            problems = [_problem(failure)]
        except OSError as error:
            raise click.ClickException(str(error)) from error
    if as_json:
        report(problems, as_json, **_as_json(comparison))
        return
    if comparison:
        _show(comparison, other)
    for problem in problems:
        click.echo(str(problem) if problem.field else f"{problem.reason}: {problem.message}")
    if problems:
        raise SystemExit(1)


def _problem(failure: Failure) -> ManifestProblem:
    return ManifestProblem(failure.reason.value, "", failure.message)


def _show(comparison: "FileComparison", other: Path) -> None:
    found = comparison.measurements
    click.echo(f"Compared with: {found.compared_with}")
    click.echo(f"Inputs: {'your samples' if found.real_samples else 'generated; give real ones with --samples'}")
    for name, figures in comparison.outputs.items():
        state = "fails" if figures.fault else "passes" if figures.is_compared else "was not compared"
        click.echo(f"Output {name} {state}")
        if figures.is_compared:
            click.echo(wrapped("    ", comparison.descriptions[name]))
    if found.cosine is not None or found.top_class_agreement is not None:
        click.echo(f"Loss: {found.loss}")
    if found.not_checked:
        click.echo(wrapped("Not checked: ", found.not_checked))
    for warning in comparison.warnings:
        click.echo(wrapped("Warning: ", warning))
    click.echo(f"{other} {'fails' if comparison.failures else 'passes'} the accuracy check")


def _as_json(comparison: "FileComparison | None") -> Json:
    if not comparison:
        return {"outputs": {}, "warnings": []}
    outputs = {
        name: {
            "passed": figures.is_compared and not figures.fault,
            "requests": figures.requests or figures.rounds_of_draws,
            "relativeError": _number(figures.error),
            "limit": _number(figures.limit),
            "shareOfLimit": {kind: _number(share) for kind, share in figures.shares.items()},
            "ownRounding": _number(figures.quantization_error),
            "comparison": comparison.descriptions[name],
        }
        for name, figures in comparison.outputs.items()
    }
    return {**comparison.measurements.to_json(), "outputs": outputs, "warnings": comparison.warnings}


def _number(value: float | None) -> float | None:
    """Rounds to three digits. Infinity and NaN become None, since JSON has neither."""
    return float(f"{value:.3g}") if value is not None and math.isfinite(value) else None
