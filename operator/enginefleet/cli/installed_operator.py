"""Finds the installed operator, and reads the settings that the chart gave it."""

import click

from enginefleet.api.schema import Json
from enginefleet.controller.settings import Settings
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import Kind

OPERATOR = "enginefleet-operator"
_BINDING = Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings")


def operator_namespace(kube: Kube) -> str | None:
    """Returns the namespace in which the chart is installed, if it is."""
    # Anyone can give a Deployment the operator's name, but only an administrator can create this binding.
    subjects = (kube.get(_BINDING, "", OPERATOR) or {}).get("subjects", [])
    return next((subject["namespace"] for subject in subjects if "namespace" in subject), None)


def operator_settings(operator: Json) -> Settings:
    """Reads the settings from the environment of the operator's Deployment."""
    variables = (entry for c in operator["spec"]["template"]["spec"]["containers"] for entry in c.get("env", []))
    text = next((entry.get("value", "") for entry in variables if entry["name"] == "ENGINEFLEET_SETTINGS"), "")
    try:
        return Settings.model_validate_json(text.replace("$$", "$"))
    except ValueError as error:
        raise click.ClickException(
            f"ENGINEFLEET_SETTINGS of the Deployment {OPERATOR} is not what this release's chart writes. "
            f"`helm upgrade` writes it again.\n{error}"
        ) from error
