"""`enginefleet import`: an InferenceModel from a KServe InferenceService, or from a Triton repository."""

from pathlib import Path

import click

from enginefleet.api.names import slug
from enginefleet.api.schema import Json
from enginefleet.cli.kserve.draft import ImportedModel, manifest_of
from enginefleet.cli.kserve.section import NotImportableError
from enginefleet.cli.kserve.translate import translate
from enginefleet.cli.manifests import UnreadableManifestError, as_yaml, read_file
from enginefleet.cli.validation.offline import check_document
from enginefleet.cli.validation.problem import ManifestProblem


@click.command("import")
@click.argument("source", metavar="FILE|DIRECTORY", type=click.Path(exists=True, allow_dash=True, path_type=Path))
@click.option("--storage-uri", help="Where the cluster finds the model. Needed for a directory.")
@click.option("--name", help="The model's name. By default the InferenceService's, or the directory's.")
@click.option("--namespace", "-n", help="By default the InferenceService's.")
def import_(source: Path, storage_uri: str | None, name: str | None, namespace: str | None) -> None:
    """Print an InferenceModel for a KServe InferenceService or LLMInferenceService, or for a local Triton repository.

    What cannot be carried over is listed on stderr.
    """
    renamed = {key: value for key, value in (("name", name), ("namespace", namespace)) if value}
    try:
        if source.is_dir():
            found = [_of_repository(source, storage_uri)]
        else:
            found = translate(read_file(source), storage_uri, name)
    except (UnreadableManifestError, NotImportableError) as error:
        raise click.ClickException(f"{source}: {error}") from error
    if len(found) > 1 and (name or storage_uri):
        raise click.UsageError(f"{source} has {len(found)} InferenceServices, and --name and --storage-uri are for one")
    for imported in found:
        imported.manifest["metadata"] |= renamed
        _refuse(imported.manifest, check_document(imported.manifest)[1])
    click.echo(as_yaml(one.manifest for one in found), nl=False)
    for imported in (one for one in found if one.left_behind):
        click.echo(f"Not carried over to {imported.manifest['metadata']['name']}:", err=True)
        for note in imported.left_behind:
            click.echo(f"  - {note}", err=True)


def _of_repository(directory: Path, storage_uri: str | None) -> ImportedModel:
    from enginefleet.cli.repository_import import repository_spec

    if not storage_uri:
        raise click.UsageError("a repository needs --storage-uri: the address at which the cluster finds it")
    spec, findings, notes = repository_spec(directory, storage_uri)
    manifest = manifest_of({"name": slug(directory.resolve().name) or "models"}, spec)
    _refuse(manifest, findings)
    return ImportedModel(manifest, notes)


def _refuse(manifest: Json, findings: list[ManifestProblem]) -> None:
    if findings:
        reasons = "".join(f"\n  {finding}" for finding in findings)
        raise click.ClickException(f"{manifest['metadata'].get('name', 'it')} cannot be carried over:{reasons}")
