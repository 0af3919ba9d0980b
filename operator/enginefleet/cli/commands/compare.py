"""`enginefleet compare`: hold one ONNX file to another with the accuracy gate, without a cluster or a GPU."""

import io
import math
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from enginefleet.api.schema import Json
from enginefleet.cli.commands.prepare import ONNX_RUNTIME_MISSING, read_spec, report
from enginefleet.cli.output import output_option, wrapped
from enginefleet.cli.validation.problem import ManifestProblem
from enginefleet.diagnosis import Failure

if TYPE_CHECKING:
    from enginefleet.engine.onnx.file_comparison import FileComparison

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("original", type=_FILE)
@click.argument("other", type=_FILE)
@click.option("--samples", type=_FILE, help="An .npz file of real inputs. Without it, inputs are seeded.")
@click.option("--max-relative-error", type=float, help="As validation.maxRelativeError.")
@click.option(
    "--filename",
    "-f",
    "manifest",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="A manifest with one InferenceModel, or `-`, for its profiles and validation.",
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
    """Judge the ONNX file OTHER, such as a quantized or FP16 copy, as the gate would judge an engine of ORIGINAL.

    Runs on the CPU. Prints each output's figures, and exits 1 if OTHER would be refused.
    """
    if max_relative_error is not None and not 0 < max_relative_error < math.inf:
        raise click.BadParameter("it must be a number above 0", param_hint="--max-relative-error")
    if not find_spec("onnxruntime"):
        raise click.ClickException(ONNX_RUNTIME_MISSING)
    from enginefleet.engine.onnx.file_comparison import compare_files

    _, spec, findings = read_spec(manifest)
    verdict = None
    if spec and not findings:
        if spec.validation.samples_uri and not samples:
            raise click.UsageError("the manifest has validation.samplesUri: give that file with --samples")
        if max_relative_error:
            spec = spec.replace(validation=spec.validation.replace(max_relative_error=max_relative_error))
        try:
            with redirect_stdout(io.StringIO()):  # the gate's log of requests
                verdict = compare_files(original, other, spec, samples)
            findings = list(map(_finding, verdict.failures))
        except Failure as failure:
            findings = [_finding(failure)]
        except OSError as error:
            raise click.ClickException(str(error)) from error
    if as_json:
        report(findings, "json", **_as_json(verdict))
        return
    if verdict:
        _show(verdict, other)
    for finding in findings:
        click.echo(str(finding) if finding.field else f"{finding.reason}: {finding.message}")
    if findings:
        raise SystemExit(1)


def _finding(failure: Failure) -> ManifestProblem:
    return ManifestProblem(failure.reason.value, "", failure.message)


def _show(verdict: "FileComparison", other: Path) -> None:
    found = verdict.measurements
    click.echo(f"Compared with: {found.compared_with}")
    click.echo(f"Inputs: {'your samples' if found.real_samples else 'seeded; give real ones with --samples'}")
    for name, figures in verdict.outputs.items():
        state = "fails" if figures.fault else "passes" if figures.is_compared else "was not compared"
        click.echo(f"Output {name} {state}")
        if figures.is_compared:
            click.echo(wrapped("    ", verdict.descriptions[name]))
    if found.not_checked:
        click.echo(wrapped("Not checked: ", found.not_checked))
    for warning in verdict.warnings:
        click.echo(wrapped("Warning: ", warning))
    click.echo(f"The gate {'refuses' if verdict.failures else 'passes'} {other}")


def _as_json(verdict: "FileComparison | None") -> Json:
    if not verdict:
        return {"outputs": {}, "warnings": []}
    outputs = {
        name: {
            "passed": figures.is_compared and not figures.fault,
            "requests": figures.requests or figures.rounds_of_draws,
            "relativeError": _number(figures.error),
            "limit": _number(figures.limit),
            "shareOfLimit": {kind: _number(share) for kind, share in figures.shares.items()},
            "ownRounding": _number(figures.quantization_error),
            "comparison": verdict.descriptions[name],
        }
        for name, figures in verdict.outputs.items()
    }
    return {**verdict.measurements.to_json(), "outputs": outputs, "warnings": verdict.warnings}


def _number(value: float | None) -> float | None:
    """JSON has no infinity."""
    return float(f"{value:.3g}") if value is not None and math.isfinite(value) else None
