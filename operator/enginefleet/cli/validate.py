"""`enginefleet validate`: check manifests, and a model against them, without a cluster or a GPU."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name

import click

from enginefleet.api.model import ModelSpec
from enginefleet.api.schema import Json
from enginefleet.cli.manifests import UnreadableError, read_file
from enginefleet.cli.pin_check import check_digest, model_digest
from enginefleet.cli.prepare import INSTALL_RUNTIME
from enginefleet.cli.spec_check import Finding, check_document, finding_of, is_meant_for_us
from enginefleet.diagnosis import Failure, Reason
from enginefleet.formats import FORMATS


@click.command()
@click.argument(
    "files",
    metavar="FILE...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, allow_dash=True, path_type=Path),
)
@click.option(
    "--model",
    type=click.Path(exists=True, path_type=Path),
    help="A local copy to check as well: the ONNX file, the repository, or the checkpoint or just its config.json.",
)
@click.option("--output", "-o", type=click.Choice(["text", "json"]), default="text", show_default=True)
def validate(files: Sequence[Path], model: Path | None, output: str) -> None:
    """Check InferenceModel manifests without a cluster or a GPU.

    Takes files, directories and `-` as kubectl does, and exits 1 on a problem.
    """
    digests: dict[str, str] = {}
    contents = {file: _read(file) for file in _expanded(files)}
    checked = [result for file, content in contents.items() for result in _check_file(file, content, model, digests)]
    if not any(contents.values()):  # as a failed export leaves it, and kubectl refuses it
        empty = Finding(Reason.INVALID_SPEC.value, "", "there is no Kubernetes object here")
        checked = [(", ".join(map(str, files)), [empty])]
    problems = [(where, finding) for where, findings in checked for finding in findings]
    if output == "json":
        located = [f if len(checked) == 1 else replace(f, message=f"{where}: {f.message}") for where, f in problems]
        report = {"valid": not problems, "problems": [asdict(f) for f in located]}
        click.echo(json.dumps(report | ({"digest": next(iter(digests.values()))} if digests else {}), indent=2))
    else:
        for where, findings in checked:
            click.echo(f"{where}: {click.style('invalid', fg='red') if findings else click.style('valid', fg='green')}")
            for finding in findings:
                click.echo(f"  {finding}")
            if where in digests:
                click.echo(f"  digest: {digests[where]}")
    if not checked:
        click.echo("No InferenceModel found, so nothing was checked.", err=True)
    if problems:
        raise SystemExit(1)


def _expanded(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from (
            sorted(p for p in path.iterdir() if p.suffix in (".yaml", ".yml", ".json")) if path.is_dir() else [path]
        )


def _read(path: Path) -> list[Json] | Finding:
    try:
        return read_file(path)
    except UnreadableError as error:
        return Finding(Reason.INVALID_SPEC.value, "", str(error))


def _check_file(
    path: Path, content: list[Json] | Finding, model: Path | None, digests: dict[str, str]
) -> Iterator[tuple[str, list[Finding]]]:
    """Notes in `digests` what `model` has as each manifest's source."""
    if isinstance(content, Finding):
        yield str(path), [content]
        return
    for document in filter(is_meant_for_us, content):
        spec, findings = check_document(document)
        metadata = document.get("metadata")
        where = f"{path}: {metadata.get('name', '?') if isinstance(metadata, dict) else '?'}"
        if model:
            findings += (faults := check_model(spec, model))
            if spec and not faults and (digest := model_digest(spec, model)):
                digests[where] = digest
                findings += _check_pins(spec, digest)
        yield where, findings


def _check_pins(spec: ModelSpec, digest: str) -> list[Finding]:
    try:
        check_digest(spec, digest)
    except Failure as failure:
        return [finding_of(failure)]
    return []


def check_model(spec: ModelSpec | None, path: Path) -> list[Finding]:
    guesses = (candidate for candidate in FORMATS.values() if candidate.looks_like_own(path))
    model_format = FORMATS[spec.model_format.name] if spec else next(guesses)
    try:
        description = model_format.describe_local(path, spec.sha256 if spec else None)
        if spec:
            model_format.check_spec(spec, description)
            for left_out in (text for check in model_format.local_checks for text in resolve_name(check)(spec, path)):
                click.echo(f"{left_out}: {INSTALL_RUNTIME}", err=True)
    except Failure as failure:
        return [finding_of(failure)]
    return []
