"""`enginefleet validate`: checks manifests offline, against a local model, and against a cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click

from enginefleet.api.schema import Json
from enginefleet.cli.cluster import api_errors, kubeconfig_options
from enginefleet.cli.manifests import UnreadableManifestError, read_file
from enginefleet.cli.output import echo_json, output_option
from enginefleet.cli.validation.autoscaling import autoscaling_notes
from enginefleet.cli.validation.local_model import ValidationResult, check_pinned_model
from enginefleet.cli.validation.offline import check_document, looks_like_inference_model
from enginefleet.cli.validation.problem import ManifestProblem, invalid_spec
from enginefleet.cli.validation.server.dry_run import ServerCheck
from enginefleet.kube.client import Kube

_NOT_CHECKED = (
    "Not checked offline: most rules for pods, and the cluster's policies and quotas. Add --server for those."
)


@click.command()
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)
@click.option(
    "--model",
    type=click.Path(exists=True, path_type=Path),
    help="A local copy of the model to check too: an ONNX file, a Triton repository, or a checkpoint or its "
    "config.json.",
)
@click.option(
    "--server",
    is_flag=True,
    help="Also send the model, and the pods made from it, to the cluster as a dry run. Nothing is stored.",
)
@click.option("--namespace", "-n", help="The namespace for manifests that name none. By default, the context's.")
@kubeconfig_options
@output_option
def validate(
    files: Sequence[Path],
    model: Path | None,
    server: bool,
    namespace: str | None,
    context: str | None,
    kubeconfig: str | None,
    as_json: bool,
) -> None:
    """Check InferenceModel manifests, offline or against a cluster.

    Takes files, directories and `-` as kubectl does, and exits 1 on a problem. Offline it applies the CRD's schema and
    finds common mistakes. With --server, the API server also applies its rules for pods, its policies and its quotas.
    """
    if not server and (namespace or context or kubeconfig):
        raise click.UsageError("--namespace, --context and --kubeconfig need --server")
    contents = {file: _read(file) for file in _expand_directories(files)}
    with api_errors():
        documents = [document for content in contents.values() if isinstance(content, list) for document in content]
        cluster = ServerCheck(Kube(context, kubeconfig), namespace, documents, _note) if server else None
        results = [
            found
            for file, content in contents.items()
            for found in _check_file(file, content, documents, model, cluster)
        ]
    if not any(contents.values()):  # a failed export leaves an empty file, which kubectl refuses too
        empty = invalid_spec("", "there is no Kubernetes object here")
        results = [(", ".join(map(str, files)), ValidationResult([empty]))]
    if as_json:
        echo_json(_as_json(results))
    else:
        for where, result in results:
            _show(where, result)
    if not results:
        click.echo("No InferenceModel found, so nothing was checked.", err=True)
    elif not (server or as_json or all(result.problems for _, result in results)):
        click.echo(_NOT_CHECKED, err=True)
    if any(result.problems for _, result in results):
        raise SystemExit(1)


def _expand_directories(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from (
            sorted(p for p in path.iterdir() if p.suffix in (".yaml", ".yml", ".json")) if path.is_dir() else [path]
        )


def _read(path: Path) -> list[Json] | ManifestProblem:
    try:
        return read_file(path)
    except UnreadableManifestError as error:
        return invalid_spec("", str(error))


def _check_file(
    path: Path,
    content: list[Json] | ManifestProblem,
    documents: Sequence[Json],
    model: Path | None,
    cluster: ServerCheck | None,
) -> Iterator[tuple[str, ValidationResult]]:
    """Yields the result for each InferenceModel, with its file and name. `documents` are those of all files."""
    if isinstance(content, ManifestProblem):
        yield str(path), ValidationResult([content])
        return
    for document in filter(looks_like_inference_model, content):
        spec, problems = check_document(document)
        metadata = document.get("metadata")
        where = f"{path}: {metadata.get('name', '?') if isinstance(metadata, dict) else '?'}"
        for note in autoscaling_notes(document, spec, documents) if spec and not problems else ():
            _note(f"{where}: {note}")
        if cluster and not problems:
            problems = cluster.check(document)
        result = check_pinned_model(spec, model) if model else ValidationResult([])
        yield where, replace(result, problems=problems + result.problems)


def _as_json(results: Sequence[tuple[str, ValidationResult]]) -> Json:
    problems = [
        problem if len(results) == 1 else replace(problem, message=f"{where}: {problem.message}")
        for where, result in results
        for problem in result.problems
    ]
    report: Json = {"valid": not problems, "problems": [*map(asdict, problems)]}
    report |= next(({"digest": one.digest} for _, one in results if one.digest), {})
    report |= next((asdict(one.repository) for _, one in results if one.repository.models), {})
    report |= next(({"checkpoint": one.checkpoint.to_json()} for _, one in results if one.checkpoint), {})
    return report


def _show(where: str, result: ValidationResult) -> None:
    click.echo(f"{where}: {click.style('invalid', fg='red') if result.problems else click.style('valid', fg='green')}")
    for line in (*result.problems, *result.summary):
        click.echo(f"  {line}")
    for model in result.repository.models:
        versions = f"version{'s' * (len(model.versions) > 1)} {', '.join(map(str, model.versions))}"
        click.echo(f"  model {model.name}: {model.backend}; {versions}")
    if result.digest:
        click.echo(f"  digest: {result.digest}")
    for note in result.repository.notes:
        click.echo(f"  {click.style('note', fg='yellow')}: {note}")


def _note(text: str) -> None:
    click.echo(f"Note: {text}", err=True)
