"""`enginefleet prepare`: do all that precedes the compiler, without a cluster or a GPU."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import click

from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.cli.manifests import UnreadableManifestError, read_file
from enginefleet.cli.validation.offline import check_document, looks_like_inference_model
from enginefleet.cli.validation.pins import check_pins
from enginefleet.cli.validation.problem import ManifestProblem, problem_of
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import MODEL_FILE
from enginefleet.formats import FORMATS

_NAME = "model"
ONNX_RUNTIME_MISSING = 'ONNX Runtime is not installed. In a clone of enginefleet, run: pip install ".[builder]"'


def model_arguments(command: Callable[..., None]) -> Callable[..., None]:
    for parameter in (
        click.option("--output", "-o", type=click.Choice(["text", "json"]), default="text", show_default=True),
        click.option(
            "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The directory to write to."
        ),
        click.option(
            "--filename",
            "-f",
            "manifest",
            type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
            help="A manifest with one InferenceModel, or `-`. Without it, the model is taken as from its URI alone.",
        ),
        click.argument("model", type=click.Path(exists=True, path_type=Path)),
    ):
        command = parameter(command)
    return command


@click.command()
@model_arguments
def prepare(model: Path, manifest: Path | None, out: Path, output: str) -> None:
    """Do to an ONNX file all that an agent does before it compiles, without a cluster or a GPU.

    Derives the profiles, converts to FP16 if asked, and decides whether requests may be joined. Writes the graph
    that TensorRT would get to OUT/model.onnx, and exits 1 on a problem.
    """
    if not find_spec("onnxruntime"):
        raise click.ClickException(ONNX_RUNTIME_MISSING)
    from enginefleet.engine.onnx.dry_run import dry_run

    _, spec, findings = read_spec(manifest)
    interface = None
    if spec and not findings:
        try:
            out.mkdir(parents=True, exist_ok=True)
            FORMATS["onnx"].check_spec(spec, FORMATS["onnx"].describe_local(model, spec.sha256))
            check_pins(spec, model)
            _refuse_overwriting(model, out)
            interface, decisions = dry_run(model, spec, out)
        except Failure as failure:
            findings = [problem_of(failure)]
        except OSError as error:
            raise click.ClickException(str(error)) from error
    if interface and output == "text":
        show_interface(interface)
        if spec and spec.build.precision == "fp16":
            click.echo(f"FP16, with {len(decisions.fp32_nodes)} nodes left in FP32")
        click.echo(f"Wrote {out / MODEL_FILE}")
    profiles = interface.to_json()["acceptedShapes"] if interface else []
    joins = bool(interface and interface.joining and interface.joining.enabled)
    report(findings, output, profiles=profiles, dynamicBatching=joins)


def _refuse_overwriting(model: Path, out: Path) -> None:
    from enginefleet.engine.onnx.graph.loading import external_files, read_graph
    from enginefleet.engine.onnx.graph.weights import weights_beside

    originals = [model, *(model.parent / location for location in external_files(read_graph(model)))]
    for target in (out / MODEL_FILE, weights_beside(out / MODEL_FILE)):
        if target.exists() and any(map(target.samefile, originals)):
            raise click.BadParameter(f"{target} belongs to the model: choose another directory", param_hint="--out")


def read_spec(manifest: Path | None) -> tuple[str, ModelSpec | None, list[ManifestProblem]]:
    """The model's name, its spec, and what is wrong with either."""
    if manifest is None:
        return _NAME, ModelSpec(storage_uri=f"pvc://local/{MODEL_FILE}"), []
    try:
        documents = list(filter(looks_like_inference_model, read_file(manifest)))
    except UnreadableManifestError as error:
        return _NAME, None, [ManifestProblem(Reason.INVALID_SPEC.value, "", str(error))]
    if len(documents) != 1:
        message = f"the manifest must hold one InferenceModel, but holds {len(documents)}"
        return _NAME, None, [ManifestProblem(Reason.INVALID_SPEC.value, "", message)]
    spec, findings = check_document(documents[0])
    if spec and spec.model_format.name != "onnx":
        return (
            _NAME,
            None,
            [ManifestProblem(Reason.INVALID_SPEC.value, "spec.modelFormat.name", "this command takes only onnx")],
        )
    return _NAME if findings else documents[0]["metadata"].get("name", _NAME), spec, findings


def report(findings: Sequence[ManifestProblem], output: str, **more: object) -> None:
    """Exits 1 on a problem."""
    if output == "json":
        click.echo(json.dumps({"valid": not findings, "problems": list(map(asdict, findings)), **more}, indent=2))
    else:
        for finding in findings:
            click.echo(str(finding))
    if findings:
        raise SystemExit(1)


def show_interface(interface: Interface) -> None:
    for index, profile in enumerate(interface.accepted_shapes):
        click.echo(f"Profile {index}")
        for name, shapes in profile.items():
            mark = " (derived)" if name in (interface.derived_inputs or ()) else ""
            click.echo(f"  {name}: min {shapes.min}, opt {shapes.opt}, max {shapes.max}{mark}")
    if interface.joining and interface.joining.reason:
        click.echo(f"Requests are not joined: {interface.joining.reason}")
    else:
        click.echo(f"Requests are joined, into batches of up to {interface.max_batch_size}")
