"""What `prepare`, `compare` and `build` share: each takes a local ONNX file, and optionally a manifest for it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import click

from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.api.schema import Json
from enginefleet.cli.manifests import UnreadableManifestError, read_file
from enginefleet.cli.output import echo_json, output_option
from enginefleet.cli.validation.local_model import ONNX_RUNTIME_MISSING
from enginefleet.cli.validation.offline import check_document, looks_like_inference_model
from enginefleet.cli.validation.problem import ManifestProblem, invalid_spec
from enginefleet.engine.task import MODEL_FILE

_DEFAULT_NAME = "model"
MANIFEST_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)


def model_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the argument MODEL and the options that `prepare` and `build` both have."""
    for parameter in (
        output_option,
        click.option(
            "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The directory to write to."
        ),
        click.option(
            "--filename",
            "-f",
            "manifest",
            type=MANIFEST_FILE,
            help="A manifest with one InferenceModel, or `-` for standard input. Without it, the defaults apply.",
        ),
        click.argument("model", type=click.Path(exists=True, path_type=Path)),
    ):
        command = parameter(command)
    return command


def require_onnx_runtime() -> None:
    if not find_spec("onnxruntime"):
        raise click.ClickException(ONNX_RUNTIME_MISSING)


def require_samples(spec: ModelSpec, samples: Path | None) -> None:
    """Requires a local copy of the samples that the spec names, since these commands fetch nothing."""
    if spec.validation.samples_uri and not samples:
        raise click.UsageError("the manifest has validation.samplesUri: give that file with --samples")


def read_spec(manifest: Path | None) -> tuple[str, ModelSpec | None, list[ManifestProblem]]:
    """Returns the model's name, its spec, and the manifest's problems."""
    if manifest is None:
        return _DEFAULT_NAME, ModelSpec(storage_uri=f"pvc://local/{MODEL_FILE}"), []
    try:
        documents = list(filter(looks_like_inference_model, read_file(manifest)))
    except UnreadableManifestError as error:
        return _DEFAULT_NAME, None, [invalid_spec("", str(error))]
    if len(documents) != 1:
        message = f"the manifest must hold one InferenceModel, but holds {len(documents)}"
        return _DEFAULT_NAME, None, [invalid_spec("", message)]
    spec, problems = check_document(documents[0])
    if spec and spec.model_format.name != "onnx":
        return _DEFAULT_NAME, None, [invalid_spec("spec.modelFormat.name", "this command takes only onnx")]
    return _DEFAULT_NAME if problems else documents[0]["metadata"].get("name", _DEFAULT_NAME), spec, problems


def report(problems: Sequence[ManifestProblem], as_json: bool, **more: object) -> None:
    """Prints the problems, and exits 1 if there are any. The JSON also gets the keys of `more`."""
    if as_json:
        echo_json({"valid": not problems, "problems": list(map(asdict, problems)), **more})
    else:
        for problem in problems:
            click.echo(str(problem))
    if problems:
        raise SystemExit(1)


def batching_json(interface: Interface | None) -> Json:
    """Returns the keys `profiles` and `dynamicBatching` of the JSON output."""
    return {
        "profiles": interface.to_json()["acceptedShapes"] if interface else [],
        "dynamicBatching": bool(interface and interface.joining and interface.joining.enabled),
    }


def show_interface(interface: Interface) -> None:
    for index, profile in enumerate(interface.accepted_shapes):
        click.echo(f"Profile {index}")
        for name, shapes in profile.items():
            mark = " (derived)" if name in (interface.derived_inputs or ()) else ""
            click.echo(f"  {name}: min {shapes.min}, opt {shapes.opt}, max {shapes.max}{mark}")
    if interface.joining and interface.joining.reason:
        click.echo(f"Dynamic batching is off: {interface.joining.reason}")
    else:
        click.echo(f"Dynamic batching is on, with batches of up to {interface.max_batch_size}")
