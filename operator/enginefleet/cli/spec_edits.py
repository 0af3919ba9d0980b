"""Edits a model as `kubectl patch` would, and prints the edit for those who deploy from git."""

import json
from http import HTTPStatus

import click
import yaml

from enginefleet.api.model import InferenceModel
from enginefleet.api.schema import Json
from enginefleet.cli.cluster import read_model
from enginefleet.cli.output import echo_json
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import INFERENCE_MODEL

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_ATTEMPTS = 20

dry_run_option = click.option("--dry-run", is_flag=True, help="Print the edit as a merge patch, and change nothing.")


def patch_between(before: InferenceModel, after: InferenceModel) -> Json:
    """Returns the JSON merge patch that turns one model's spec and annotations into the other's."""
    old, new = (
        {"metadata": {"annotations": model.metadata.annotations}, "spec": model.spec.without_defaults()}
        for model in (before, after)
    )
    return _diff(old, new)


def apply_patch(kube: Kube, model: InferenceModel, patch: Json) -> InferenceModel:
    """Applies the patch, unless someone has edited the spec since `model` was read."""
    for _ in range(_ATTEMPTS):
        now = read_model(kube, model.namespace, model.name)
        if (now.metadata.uid, now.spec.replace(replicas=0)) != (model.metadata.uid, model.spec.replace(replicas=0)):
            raise click.ClickException(f"{model.name} was edited meanwhile, so nothing was changed")
        own: Json = {"resourceVersion": now.metadata.resource_version}
        # The next `kubectl apply` removes only the fields that this annotation lists.
        if applied := _last_applied(now):
            own |= {"annotations": {_LAST_APPLIED: json.dumps(_patched(applied, patch))}}
        body = patch | {"metadata": _joined(patch.get("metadata", {}), own)}
        try:
            return InferenceModel.model_validate(kube.merge(INFERENCE_MODEL, model.namespace, model.name, body))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:  # which each write of the status causes
                raise
    raise click.ClickException(f"{model.name} keeps changing, so nothing was changed. Try again")


def report(model: InferenceModel, release: str, patch: Json, lines: list[str], *, dry_run: bool, as_json: bool) -> None:
    """Prints the result. A dry run's standard output is the patch alone, for `kubectl patch --patch-file`."""
    if as_json:
        fields = {"release": release, "dryRun": dry_run, "patch": patch, "messages": lines}
        echo_json({"namespace": model.namespace, "name": model.name, **fields})
    elif dry_run:
        click.echo("".join(f"# {line}\n" for line in lines) + yaml.safe_dump(patch), nl=False)
    else:
        click.echo("\n".join(lines))


def suspension_note(model: InferenceModel) -> list[str]:
    return [f"{model.name} is suspended, so this takes effect once `suspend` is removed."] * model.spec.suspend


def _last_applied(model: InferenceModel) -> Json | None:
    try:
        applied = json.loads(model.metadata.annotations.get(_LAST_APPLIED, ""))
    except ValueError:
        return None
    return applied if isinstance(applied, dict) else None


def _joined(metadata: Json, own: Json) -> Json:
    return metadata | own | {"annotations": metadata.get("annotations", {}) | own.get("annotations", {})}


def _diff(old: Json, new: Json) -> Json:
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if not (isinstance(value, dict) and isinstance(old.get(key), dict)):
            patch |= {} if key in old and old[key] == value else {key: value}
        elif inner := _diff(old[key], value):
            patch[key] = inner
    return patch


def _patched(target: object, patch: Json) -> Json:
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        result[key] = _patched(result.get(key), value) if isinstance(value, dict) else value
    return {key: value for key, value in result.items() if value is not None}
