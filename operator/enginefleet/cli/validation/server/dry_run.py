"""Sends a model, and the objects made from it, to the API server as dry runs, and reports refusals as problems.

A refusal counts against the manifest only if it can be traced to a field. Any other ends the command with no verdict,
since the cause may lie in the cluster, in the chart's values, or in a value that the dry run had to assume.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, reduce
from http import HTTPStatus

import click
from pydantic import ValidationError

from enginefleet.api.model import InferenceModel, ModelSpec
from enginefleet.api.model_status import History
from enginefleet.api.problem import Problem
from enginefleet.api.schema import Json
from enginefleet.cli.validation.problem import ManifestProblem, invalid_spec
from enginefleet.cli.validation.server import refusals
from enginefleet.cli.validation.server.objects import DryRunObject, ObjectBuilder
from enginefleet.cli.validation.server.settings import assumed_settings, installed_settings
from enginefleet.controller.decide.rollout.target import choose_target
from enginefleet.controller.reconcile.writer import FIELD_MANAGER
from enginefleet.controller.settings import Settings
from enginefleet.controller.views.policy import Limit, Quota
from enginefleet.diagnosis import Reason
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import INFERENCE_MODEL, LIMIT_RANGE, POD, QUOTA

# The fields that reach the objects. Those that a policy is likely to require come last.
_SUSPECTS = (
    *("priorityClassName", "runtimeClassName", "serviceAccountName", "imagePullSecrets", "secretName", "env"),
    *("affinity", "tolerations", "nodeSelector", "acceleratorSelector.resourceName", "build.llm.tensorParallelism"),
    *("sharing", "service.type", "service.annotations", "service.labels", "router.resources", "sourceResources"),
    *("resources", "podAnnotations", "podLabels"),
)
# Admission refuses a pod that names one of these kinds of object while it does not exist.
_REFERENCES = {
    "priorityClassName": "PriorityClass",
    "runtimeClassName": "RuntimeClass",
    "serviceAccountName": "ServiceAccount",
}
_ASSUMED = (
    "the chart's values could not be read, so the pods' images and the chart's other settings were assumed, and "
    "`runtime` was not checked"
)


class ServerCheck:
    """Checks manifests against one cluster. `documents` are all the objects of the input, of any kind."""

    def __init__(
        self, kube: Kube, namespace: str | None, documents: Sequence[Json], note: Callable[[str], None]
    ) -> None:
        self._kube, self._namespace, self._documents = kube, namespace, documents
        self._note = cache(note)  # each note is given once

    def check(self, document: Json) -> list[ManifestProblem]:
        """Returns the problems of a manifest that has passed the offline checks."""
        namespace = document["metadata"].get("namespace") or self._namespace or self._kube.default_namespace
        if self._namespace not in (None, "", namespace):
            raise click.ClickException(f"the manifest's namespace is {namespace}, but --namespace is {self._namespace}")
        try:
            return self._check(document | {"metadata": document["metadata"] | {"namespace": namespace}})
        except ApiError as error:
            if refusals.is_missing_right(error):
                cause = f"--server needs the role `edit` in namespace {namespace}: {refusals.explanation(error)}"
            elif error.status == HTTPStatus.NOT_FOUND and str(error).startswith("namespaces "):
                cause = f"the cluster has no namespace {namespace}"
            elif error.status == HTTPStatus.NOT_FOUND:
                cause = "the cluster has no InferenceModel CRD: is enginefleet installed?"
            elif error.status == HTTPStatus.UNAUTHORIZED:
                raise
            else:
                cause = f"the dry run failed: {refusals.explanation(error)}"
            raise click.ClickException(cause) from error

    @cached_property
    def _installed_settings(self) -> Settings | None:
        return installed_settings(self._kube)

    def _check(self, document: Json) -> list[ManifestProblem]:
        namespace, name = document["metadata"]["namespace"], document["metadata"].get("name")
        stored = self._kube.get(INFERENCE_MODEL, namespace, name) if name else None
        try:
            model = InferenceModel.model_validate(self._dry_run_model(document, stored))
        except ApiError as error:
            if not refusals.is_refusal(error) or refusals.would_fit_empty_quota(error):
                raise
            refused = f"the cluster refuses the model: {refusals.explanation(error)}"
            return [invalid_spec(*fault) for fault in refusals.faults_of(error) or [("", refused)]]
        if settings := self._installed_settings:
            active = model.replace(spec=model.spec.replace(suspend=False))
            if problem := choose_target(active, History(), None, settings).problem:
                return [ManifestProblem(problem.reason, f"spec.{_field_at_fault(model, problem)}", problem.message)]
        ranges, quotas = (list(self._kube.list(kind, model.namespace)) for kind in (LIMIT_RANGE, QUOTA))
        builder = ObjectBuilder(
            settings or assumed_settings(self._kube, model),
            [Limit.parse(entry) for found in ranges for entry in found["spec"].get("limits") or []],
            [*map(Quota.parse, quotas)],
        )
        problems = self._check_objects(self._without_own_references(model), builder, exists=bool(stored))
        if not (settings or problems):
            self._note(_ASSUMED)
            if model.spec.shares_gpus:
                self._note("whether the cluster is set up for `sharing` was not checked either")
        return problems

    def _dry_run_model(self, document: Json, stored: Json | None) -> Json:
        metadata = {key: value for key, value in document["metadata"].items() if key != "resourceVersion"}
        if not stored:
            return self._kube.dry_run_create(INFERENCE_MODEL, document | {"metadata": metadata})
        # A patch cannot conflict with the operator's writes of the status, and this one drops fields that were removed.
        patch = [{"op": "add", "path": "/spec", "value": document["spec"]}]
        for key in ("labels", "annotations"):
            merged = stored["metadata"].get(key, {}) | metadata.get(key, {})
            patch.append({"op": "add", "path": f"/metadata/{key}", "value": merged})
        return self._kube.dry_run_patch(INFERENCE_MODEL, metadata, patch)

    def _without_own_references(self, model: InferenceModel) -> InferenceModel:
        """Leaves out references to objects of the same input, which may not exist until that is applied."""
        for field, kind in _REFERENCES.items():
            name = model.spec.to_json().get(field)
            metadata = (document.get("metadata") for document in self._documents if document.get("kind") == kind)
            if name and any(isinstance(found, dict) and found.get("name") == name for found in metadata):
                self._note(f"{model.name}: spec.{field} was not checked, since the input itself defines {kind} {name}")
                model = _without(model, field) or model
        return model

    def _check_objects(self, model: InferenceModel, builder: ObjectBuilder, *, exists: bool) -> list[ManifestProblem]:
        for made in builder.objects(model):
            if not (error := self._refusal(made)):
                continue
            refused = f"the cluster refuses {made.title}: {refusals.explanation(error)}"
            # The model's own pods may be what fills the quota.
            if refusals.would_fit_empty_quota(error) and (exists or not made.is_needed):
                self._note(f"{model.name}: for now, {refused}")
            elif faults := self._trace(error, made, model, builder):
                return [invalid_spec(*fault) for fault in faults.items()]
            elif made.is_needed:
                raise click.ClickException(f"{model.name}: no field of the manifest was found at fault, but {refused}")
            else:
                self._note(f"{model.name}: {refused}")
        return []

    def _refusal(self, made: DryRunObject) -> ApiError | None:
        try:
            self._kube.dry_run_apply(made.kind, made.body, FIELD_MANAGER)
        except ApiError as error:
            if not refusals.is_refusal(error):
                raise
            return error
        return None

    def _trace(
        self, error: ApiError, made: DryRunObject, model: InferenceModel, builder: ObjectBuilder
    ) -> dict[str, str]:
        """Returns the fields of the manifest that cause the refusal, each with a message."""
        if made.kind == POD and (faults := refusals.spec_faults(error, made, model.spec.without_defaults())):
            return faults
        field, cause = self._eliminate(error, made, model, builder)
        # The chart can give a source pod the labels and resources that it seems to lack.
        is_built_as_by_operator = self._installed_settings or made.resources_field != "sourceResources"
        if not field and made.kind == POD and made.is_needed and is_built_as_by_operator:
            field = refusals.missing_field(error, made)
        return {field: f"the cluster refuses {made.title}: {refusals.explanation(cause)}"} if field else {}

    def _eliminate(
        self, error: ApiError, made: DryRunObject, model: InferenceModel, builder: ObjectBuilder
    ) -> tuple[str | None, ApiError]:
        """Finds a field without which the object is accepted, and the refusal that it causes.

        Admission names no field. So this leaves out each field alone and then, for several faults, one after another.
        """
        for is_cumulative in (False, True):
            rest, cause = model, error
            for field in _SUSPECTS:
                if not (smaller := _without(rest, field)):
                    continue
                refusal = self._refusal(next(new for new in builder.objects(smaller) if new.title == made.title))
                if not refusal:
                    return f"spec.{field}", cause
                if is_cumulative:
                    rest, cause = smaller, refusal
        return None, error


def _field_at_fault(model: InferenceModel, problem: Problem) -> str:
    """Returns the field of the spec that asks for something that the chart's values lack."""
    if problem.reason == Reason.SHARING_NOT_SET_UP:
        return "sharing"
    return "runtime" if f"runtime {model.spec.runtime!r}" in problem.message else "fallbackRuntimes"


def _without(model: InferenceModel, field: str) -> InferenceModel | None:
    """Returns the model without a field of its spec, or None if the field is not set or cannot be left out."""
    spec, (*parents, last) = model.spec.without_defaults(), field.split(".")
    with suppress(KeyError, ValidationError):
        del reduce(lambda node, step: node[step], parents, spec)[last]
        return model.replace(spec=ModelSpec.model_validate(spec))
    return None
