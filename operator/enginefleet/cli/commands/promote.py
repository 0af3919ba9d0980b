"""`enginefleet promote`: lets a canary replace the release that serves."""

import click

from enginefleet.api.model import InferenceModel
from enginefleet.api.releases import Outcome, ReleaseRecord
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.cli.output import output_option
from enginefleet.cli.spec_edits import apply_patch, dry_run_option, report, suspension_note
from enginefleet.controller.decide.releases.rollback import is_asked_for
from enginefleet.kube.client import Kube

_PATCH = {"spec": {"canaryTrafficPercent": 100}}


@click.command()
@click.argument("name", metavar="MODEL")
@dry_run_option
@output_option
@with_cluster
def promote(kube: Kube, namespace: str, name: str, dry_run: bool, as_json: bool) -> None:
    """Give a model's canary all requests.

    It sets canaryTrafficPercent to 100, and an ordinary rollout follows.
    """
    model = read_model(kube, namespace, name)
    canary = _canary_of(model)
    if not dry_run:
        apply_patch(kube, model, _PATCH)
    lines = [f"Release {canary.name} {'would replace' if dry_run else 'replaces'} {model.status.serving_release}."]
    report(model, canary.name, _PATCH, lines + suspension_note(model), dry_run=dry_run, as_json=as_json)


def _canary_of(model: InferenceModel) -> ReleaseRecord:
    """Returns the canary, provided that the share is for it: otherwise an untried change would get all requests."""
    records = model.status.releases
    if not (canary := next((record for record in records if record.outcome is Outcome.CANARY), None)):
        newest = f". Its newest release, {records[0].name}, is {records[0].outcome}" if records else ""
        raise click.ClickException(f"{model.name} has no canary{newest}")
    kept = model.status.history.release_specs.get(canary.name)
    is_seen = model.status.observed_generation == model.metadata.generation and not model.spec.suspend
    if not (is_asked_for(model, canary, kept) or (is_seen and model.status.target_release == canary.name)):
        raise click.ClickException(f"the spec of {model.name} no longer asks for the canary {canary.name}")
    return canary
