"""`enginefleet validate`: check manifests, and a model against them, without a cluster or a GPU."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name

import click

from enginefleet.api.model import ModelSpec
from enginefleet.api.schema import Json
from enginefleet.api.spec.llm import Checkpoint
from enginefleet.cli.commands.prepare import ONNX_RUNTIME_MISSING
from enginefleet.cli.manifests import UnreadableManifestError, read_file
from enginefleet.cli.validation.offline import ManifestProblem, check_document, looks_like_inference_model, problem_of
from enginefleet.cli.validation.pins import check_digest, model_digest
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.planning.summary import summarize
from enginefleet.engine.model_repository.report import RepositoryReport
from enginefleet.formats import FORMATS


@dataclass(frozen=True)
class Checked:
    findings: list[ManifestProblem]
    repository: RepositoryReport = field(default_factory=RepositoryReport)
    digest: str | None = None
    checkpoint: Checkpoint | None = None
    summary: Sequence[str] = ()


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
    contents = {file: _read(file) for file in _expanded(files)}
    checked = [result for file, content in contents.items() for result in _check_file(file, content, model)]
    if not any(contents.values()):  # as a failed export leaves it, and kubectl refuses it
        empty = ManifestProblem(Reason.INVALID_SPEC.value, "", "there is no Kubernetes object here")
        checked = [(", ".join(map(str, files)), Checked([empty]))]
    problems = [(where, finding) for where, one in checked for finding in one.findings]
    if output == "json":
        located = [f if len(checked) == 1 else replace(f, message=f"{where}: {f.message}") for where, f in problems]
        report: Json = {"valid": not problems, "problems": [asdict(f) for f in located]}
        report |= next(({"digest": one.digest} for _, one in checked if one.digest), {})
        report |= next((asdict(one.repository) for _, one in checked if one.repository.models), {})
        report |= next(({"checkpoint": one.checkpoint.to_json()} for _, one in checked if one.checkpoint), {})
        click.echo(json.dumps(report, indent=2))
    else:
        for where, one in checked:
            _show(where, one)
    if not checked:
        click.echo("No InferenceModel found, so nothing was checked.", err=True)
    if problems:
        raise SystemExit(1)


def _show(where: str, checked: Checked) -> None:
    click.echo(f"{where}: {click.style('invalid', fg='red') if checked.findings else click.style('valid', fg='green')}")
    for line in (*checked.findings, *checked.summary):
        click.echo(f"  {line}")
    for model in checked.repository.models:
        versions = f"version{'s' * (len(model.versions) > 1)} {', '.join(map(str, model.versions))}"
        click.echo(f"  model {model.name}: {model.backend}; {versions}")
    if checked.digest:
        click.echo(f"  digest: {checked.digest}")
    for note in checked.repository.notes:
        click.echo(f"  {click.style('note', fg='yellow')}: {note}")


def _expanded(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from (
            sorted(p for p in path.iterdir() if p.suffix in (".yaml", ".yml", ".json")) if path.is_dir() else [path]
        )


def _read(path: Path) -> list[Json] | ManifestProblem:
    try:
        return read_file(path)
    except UnreadableManifestError as error:
        return ManifestProblem(Reason.INVALID_SPEC.value, "", str(error))


def _check_file(path: Path, content: list[Json] | ManifestProblem, model: Path | None) -> Iterator[tuple[str, Checked]]:
    if isinstance(content, ManifestProblem):
        yield str(path), Checked([content])
        return
    for document in filter(looks_like_inference_model, content):
        spec, findings = check_document(document)
        metadata = document.get("metadata")
        where = f"{path}: {metadata.get('name', '?') if isinstance(metadata, dict) else '?'}"
        checked = check_model(spec, model) if model else Checked([])
        if spec and model and not checked.findings and (digest := model_digest(spec, model)):
            checked = replace(checked, findings=_check_pins(spec, digest), digest=digest)
        yield where, replace(checked, findings=findings + checked.findings)


def _check_pins(spec: ModelSpec, digest: str) -> list[ManifestProblem]:
    try:
        check_digest(spec, digest)
    except Failure as failure:
        return [problem_of(failure)]
    return []


def check_model(spec: ModelSpec | None, path: Path) -> Checked:
    repository = RepositoryReport()
    guesses = (candidate for candidate in FORMATS.values() if candidate.looks_like_own(path))
    model_format = FORMATS[spec.model_format.name] if spec else next(guesses)
    try:
        description = model_format.describe_local(path, spec.sha256 if spec else None)
        if spec:
            model_format.check_spec(spec, description)
            for said in (said for check in model_format.local_checks for said in resolve_name(check)(spec, path)):
                if isinstance(said, RepositoryReport):
                    repository = said
                else:
                    click.echo(f"{said}: {ONNX_RUNTIME_MISSING}", err=True)
    except Failure as failure:
        return Checked([problem_of(failure)])
    if spec and (checkpoint := description.checkpoint):
        return Checked([], checkpoint=checkpoint, summary=summarize(checkpoint, spec.build.llm))
    return Checked([], repository)
