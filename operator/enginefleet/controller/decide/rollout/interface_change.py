"""Decides whether the target release would break a model's clients, and holds it until that is approved."""

import shlex
from collections.abc import Mapping

from enginefleet.api.interface import LONGEST_REASON, Interface
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import MAX_LOSSES, History, InterfaceChange
from enginefleet.api.names import APPROVE_ANNOTATION, fingerprint
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.interface_losses import accepted_profiles, interface_losses, models_of
from enginefleet.diagnosis import Failure, Reason
from enginefleet.formats import FORMATS

_FROM_GIT = "If you deploy from git, put that annotation in the manifest instead."


def interface_change(
    target: Placement | None, history: History, placements: Mapping[str, Placement], workload: Workload
) -> InterfaceChange | None:
    """Compares the target's interface with that of the release that clients know.

    The result stays in the status after that release has gone, until the next revision.
    """
    model, known = workload.model, history.known_release
    if not (target and known):
        earlier = model.status.interface_change
        return None if earlier and earlier.approve_command else earlier
    if not (change := _compare(placements[known.id], target, history, model)):
        return None
    is_held = (
        model.spec.rollout.hold_on_interface_change
        and not _is_approved(change, model)
        and change.revision not in (release.revision.name for release in history.releases)
        and not _has_never_served(history, workload)
    )
    return change.replace(approve_command=_approve_command(change, model) if is_held else None)


def use_up_approval(history: History, change: InterfaceChange | None, model: InferenceModel) -> History:
    """Records an approval as used once its change has rolled out.

    The annotation may stay in a manifest for good, and must not approve the same loss a second time.
    """
    known = history.known_release
    if change and known and known.revision.name == change.revision and _is_approved(change, model):
        return history.replace(used_approval=change.approval)
    return history


def as_problem(change: InterfaceChange) -> Problem:
    failure = Failure(Reason.INTERFACE_CHANGED, change.summary, change.losses)
    problem = Problem.from_failure(failure, Stage.CHECK, Scope.MODEL)
    return problem.replace(remedy=f"{problem.remedy} To set it, run `{change.approve_command}`. {_FROM_GIT}")


def _compare(known: Placement, target: Placement, history: History, model: InferenceModel) -> InterfaceChange | None:
    old, new = known.release.revision, target.release.revision
    before, after = known.interface, target.interface
    if not before and target.release != history.deployed:
        before = model.status.interface
    if new.name == old.name or not (before and after):
        earlier = model.status.interface_change
        return earlier if earlier and earlier.revision == new.name else None
    if old.is_outdated:
        before = _with_unrecorded_fields(before, after, has_same_files=old.source_digest == new.source_digest)
    lost = [*interface_losses(before, after, model.name), *FORMATS[new.format].lost_limits(old, new)]
    if not lost:
        return None
    # No UID or digest goes in, so a change that was approved in staging has the same approval in production.
    approval = fingerprint([sorted(lost), _offered(after, model.name)], 12)
    return InterfaceChange(
        revision=new.name,
        losses=[loss[:LONGEST_REASON] for loss in _shortened(lost)],
        # With a letter first, YAML cannot take it for a number.
        approval=f"change-{approval}-again" if history.used_approval == f"change-{approval}" else f"change-{approval}",
    )


def _with_unrecorded_fields(before: Interface, after: Interface, *, has_same_files: bool) -> Interface:
    """Fills in what an outdated revision's stored interface lacks, so that it is not reported as a loss."""
    rebuilt = {model.name: model for model in after.models or []}
    fields = ["sequence_idle_seconds", "decoupled", *["max_batch_size"] * has_same_files]
    models = [
        model.replace(**{field: getattr(rebuilt.get(model.name, model), field) for field in fields})
        for model in before.models or []
    ]
    return before.replace(models=models or None)


def _offered(interface: Interface, name: str) -> object:
    """Returns what clients can send and get after the change, for the approval's hash.

    The losses alone would not do: narrowing a shape to 4 and to 2 loses the same largest request.
    """
    return [
        [
            model.name,
            [tensor.to_json() for tensor in (*model.inputs, *model.outputs)],
            [{tensor: [shapes.min, shapes.max] for tensor, shapes in p.items()} for p in accepted_profiles(model)],
        ]
        for model in models_of(interface, name)
    ]


def _shortened(lost: list[str]) -> list[str]:
    shown = MAX_LOSSES - 1
    return lost if len(lost) <= MAX_LOSSES else [*lost[:shown], f"and {len(lost) - shown} more"]


def _is_approved(change: InterfaceChange, model: InferenceModel) -> bool:
    return bool(change.approval) and model.metadata.annotations.get(APPROVE_ANNOTATION, "").strip() == change.approval


def _has_never_served(history: History, workload: Workload) -> bool:
    """Whether this is a first release whose pods have never served, and so has no clients to protect."""
    return bool(history.pod_failure and not (history.proven_pods or history.last_good_before or workload.available))


def _approve_command(change: InterfaceChange, model: InferenceModel) -> str:
    annotation = f"{APPROVE_ANNOTATION}={change.approval}"
    return shlex.join(["kubectl", "annotate", f"imodel/{model.name}", "-n", model.namespace, annotation, "--overwrite"])
