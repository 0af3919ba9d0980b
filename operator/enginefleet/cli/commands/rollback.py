"""`enginefleet rollback`: edits a model's spec back to that of an earlier release."""

import secrets
import time
from collections.abc import Callable, Iterator

import click
from pydantic import ValidationError

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import CHECK_RELEASE_ANNOTATION
from enginefleet.api.releases import Outcome, ReleaseRecord, ReleaseSpec
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.cli.output import output_option
from enginefleet.cli.spec_edits import apply_patch, dry_run_option, patch_between, report, suspension_note
from enginefleet.controller.decide.releases.rollback import is_asked_for, previous_release, rolled_back
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import INFERENCE_MODEL

_POLL_SECONDS, _START_SECONDS = 0.5, 15


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--to", metavar="RELEASE", help="The release to go back to, as `enginefleet history` names it.")
@dry_run_option
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=600,
    show_default=True,
    help="Seconds to wait for the files of a release that no node has any more.",
)
@output_option
@with_cluster
def rollback(kube: Kube, namespace: str, name: str, to: str | None, dry_run: bool, timeout: int, as_json: bool) -> None:
    """Go back to the previous good release, or give a canary up.

    It edits the spec, and an ordinary rollout follows. If the release's files are neither on a node nor at its source,
    it changes nothing and exits 1.
    """
    model = read_model(kube, namespace, name)
    record, kept = choose_release(model, to)
    try:
        patch = patch_between(model, rolled_back(model, record, kept))
    except ValidationError as error:
        rule = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise click.ClickException(f"release {record.name} does not fit the rest of the spec: {rule}") from error
    lines = [f"{name} {'would go' if dry_run else 'goes'} back to release {record.name}, from {record.storage_uri}."]
    if dry_run:
        lines += ["No node has its files, so its source must still have them."] * (not record.on_nodes)
    else:
        if record.on_nodes:
            edited = apply_patch(kube, model, patch)
        else:
            click.echo(f"No node has the files of {record.name}. Fetching them from {record.storage_uri}", err=True)
            edited = _edit_if_source_has_files(kube, model, record, lambda: apply_patch(kube, model, patch), timeout)
        lines += [] if model.spec.suspend else _how_it_starts(kube, edited)
    report(model, record.name, patch, lines + suspension_note(model), dry_run=dry_run, as_json=as_json)


def choose_release(model: InferenceModel, name: str | None) -> tuple[ReleaseRecord, ReleaseSpec]:
    records, specs = model.status.releases, model.status.history.release_specs
    if not name:
        if not (record := previous_release(model, records, specs)):
            raise click.ClickException(f"{model.name} has no earlier release that served, so there is none to go to")
    elif not (named := [record for record in records if record.name == name]):
        names = ", ".join(dict.fromkeys(record.name for record in records)) or "none"
        raise click.ClickException(f"{model.name} has no release {name!r}. Its releases are: {names}")
    elif not (record := next((record for record in named if record.outcome.is_good), None)):
        raise click.ClickException(f"release {name} never served in full: it is {named[0].outcome}")
    if not (kept := specs.get(record.name)):
        why = "was too large to keep" if record.time else "is not known, since it is older than enginefleet 0.3.0"
        advice = f"Apply its manifest, with `digest: {record.digest}`"
        raise click.ClickException(f"the spec of release {record.name} {why}. {advice}")
    if is_asked_for(model, record, kept):
        advice = ". To leave the tuned settings, turn off `tuning` and `precision: auto`" * model.spec.is_searched
        raise click.ClickException(f"the spec of {model.name} already asks for release {record.name}{advice}")
    return record, kept


def _edit_if_source_has_files(
    kube: Kube, model: InferenceModel, record: ReleaseRecord, edit: Callable[[], InferenceModel], timeout: int
) -> InferenceModel:
    """Asks the operator, since only a source pod has the model's credentials and the cluster's network."""

    def annotate(value: str | None) -> None:
        patch = {"metadata": {"annotations": {CHECK_RELEASE_ANNOTATION: value}}}
        kube.merge(INFERENCE_MODEL, model.namespace, model.name, patch)

    annotate(request := f"{record.name}.{secrets.token_hex(4)}")
    try:
        for now in _readings(kube, model, timeout):
            if (check := now.status.source_check) and check.request == request:
                if check.problem:
                    cause = f"{check.problem.reason}: {check.problem.message}"
                    raise click.ClickException(f"release {record.name} cannot come back, so nothing changed. {cause}")
                if check.found:
                    return edit()
        raise click.ClickException(f"the files of {record.name} did not come in {timeout} s, so nothing changed")
    finally:
        annotate(None)


def _how_it_starts(kube: Kube, model: InferenceModel) -> list[str]:
    """Waits briefly for the operator, to tell of a rollback that needs a person, such as one that breaks clients."""
    where = f"{model.name} -n {model.namespace}"
    for status in (now.status for now in _readings(kube, model, _START_SECONDS)):
        if status.observed_generation < model.metadata.generation:
            continue
        outcome = next((record.outcome for record in status.releases if record.name == status.target_release), None)
        if (stalled := status.condition("Stalled")) and outcome in (None, Outcome.HELD, Outcome.FAILED):
            command = status.interface_change and status.interface_change.approve_command
            advice = f"Approve it with: {command}" if command else f"See `enginefleet explain {where}`."
            raise click.ClickException(f"the spec is edited, but the rollout cannot start: {stalled.message}\n{advice}")
        if outcome not in (None, Outcome.BUILDING):
            break
    return [f"Follow it with `enginefleet status {where} --watch`."]


def _readings(kube: Kube, model: InferenceModel, seconds: float) -> Iterator[InferenceModel]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield read_model(kube, model.namespace, model.name)
        time.sleep(_POLL_SECONDS)
