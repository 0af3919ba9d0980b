"""`enginefleet import`: writes an InferenceModel for a KServe service or a Triton repository."""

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
@click.option("--storage-uri", help="The model's storageUri. Required for a directory.")
@click.option("--name", help="The model's name. By default the InferenceService's, or the directory's.")
@click.option("--namespace", "-n", help="The model's namespace. By default the InferenceService's.")
def import_(source: Path, storage_uri: str | None, name: str | None, namespace: str | None) -> None:
    """Convert a KServe service or a Triton repository to a manifest.

    FILE holds InferenceServices or LLMInferenceServices, and DIRECTORY is a local Triton model repository. The
    InferenceModel goes to standard output, and the settings that cannot be carried over to standard error.
    """
    renamed = {key: value for key, value in (("name", name), ("namespace", namespace)) if value}
    try:
        if source.is_dir():
            found = [_import_repository(source, storage_uri)]
        else:
            found = translate(read_file(source), storage_uri, name)
    except (UnreadableManifestError, NotImportableError) as error:
        raise click.ClickException(f"{source}: {error}") from error
    if len(found) > 1 and (name or storage_uri):
        raise click.UsageError(f"{source} has {len(found)} InferenceServices, and --name and --storage-uri are for one")
    for imported in found:
        imported.manifest["metadata"] |= renamed
        _fail_on(imported.manifest, check_document(imported.manifest)[1])
    click.echo(as_yaml(one.manifest for one in found), nl=False)
    for imported in (one for one in found if one.not_imported):
        click.echo(f"Not carried over to {imported.manifest['metadata']['name']}:", err=True)
        for note in imported.not_imported:
            click.echo(f"  - {note}", err=True)


def _import_repository(directory: Path, storage_uri: str | None) -> ImportedModel:
    from enginefleet.cli.repository_import import repository_spec

    if not storage_uri:
        raise click.UsageError("a repository needs --storage-uri: the address at which the cluster finds it")
    spec, problems, notes = repository_spec(directory, storage_uri)
    manifest = manifest_of({"name": slug(directory.resolve().name) or "models"}, spec)
    _fail_on(manifest, problems)
    return ImportedModel(manifest, notes)


def _fail_on(manifest: Json, problems: list[ManifestProblem]) -> None:
    if problems:
        reasons = "".join(f"\n  {problem}" for problem in problems)
        raise click.ClickException(f"{manifest['metadata'].get('name', 'it')} cannot be carried over:{reasons}")
