"""`enginefleet prepare`: runs every step that precedes the compiler, without a cluster or a GPU."""

from pathlib import Path

import click

from enginefleet.cli.onnx_file import (
    batching_json,
    model_arguments,
    read_spec,
    report,
    require_onnx_runtime,
    show_interface,
)
from enginefleet.cli.validation.pins import check_pins
from enginefleet.cli.validation.problem import problem_of
from enginefleet.diagnosis import Failure
from enginefleet.engine.task import MODEL_FILE
from enginefleet.formats import FORMATS


@click.command()
@model_arguments
def prepare(model: Path, manifest: Path | None, out: Path, as_json: bool) -> None:
    """Prepare an ONNX file for TensorRT, without a cluster or a GPU.

    As an agent would, it derives the optimization profiles, converts to FP16 if the manifest asks for it, and decides
    whether dynamic batching is safe. It writes the graph that TensorRT would get to OUT/model.onnx, and exits 1 on a
    problem.
    """
    require_onnx_runtime()
    from enginefleet.engine.onnx.dry_run import dry_run

    _, spec, problems = read_spec(manifest)
    interface = None
    if spec and not problems:
        try:
            out.mkdir(parents=True, exist_ok=True)
            FORMATS["onnx"].check_spec(spec, FORMATS["onnx"].describe_local(model, spec.sha256))
            check_pins(spec, model)
            _refuse_overwriting(model, out)
            interface, decisions = dry_run(model, spec, out)
        except Failure as failure:
            problems = [problem_of(failure)]
        except OSError as error:
            raise click.ClickException(str(error)) from error
    if interface and not as_json:
        show_interface(interface)
        if spec and spec.build.precision == "fp16":
            click.echo(f"FP16, with {len(decisions.fp32_nodes)} nodes left in FP32")
        click.echo(f"Wrote {out / MODEL_FILE}")
    report(problems, as_json, **batching_json(interface))


def _refuse_overwriting(model: Path, out: Path) -> None:
    from enginefleet.engine.onnx.graph.loading import external_files, read_graph
    from enginefleet.engine.onnx.graph.weights import weights_beside

    originals = [model, *(model.parent / location for location in external_files(read_graph(model)))]
    for target in (out / MODEL_FILE, weights_beside(out / MODEL_FILE)):
        if target.exists() and any(map(target.samefile, originals)):
            raise click.BadParameter(f"{target} belongs to the model: choose another directory", param_hint="--out")
