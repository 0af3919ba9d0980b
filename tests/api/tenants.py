"""Users with few rights, and a way to run the command as one of them."""

import json
import re
from pathlib import Path

from click.testing import CliRunner, Result

from enginefleet.cli.main import main
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import Kind
from tests.chart.helm import render

_RBAC = "rbac.authorization.k8s.io"
_ROLES = ("view", "edit", "admin")
NAMESPACE = Kind("v1", "Namespace", "namespaces")
_CLUSTER_ROLE = Kind(f"{_RBAC}/v1", "ClusterRole", "clusterroles")


def put(kube: Kube, manifest: dict) -> dict:
    """Creates the object with its status, which no controller or kubelet is here to write."""
    name = manifest["kind"]
    plural = re.sub("ys$", "ies", name.lower() + ("es" if name.endswith("s") else "s"))
    kind = Kind(manifest["apiVersion"], name, plural)
    stored = kube.apply(kind, {key: value for key, value in manifest.items() if key != "status"}, "test")
    if "status" not in manifest:
        return stored
    metadata = stored["metadata"]
    return kube.merge(kind, metadata.get("namespace", ""), metadata["name"], {"status": manifest["status"]}, "/status")


def user(kubeconfig: Path, name: str) -> Path:
    """The kubeconfig of someone who has no right yet. A token, since most clusters give no certificates."""
    kube = Kube(kubeconfig=str(kubeconfig))
    put(kube, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "default", "name": name}})
    asked = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
    token = kube._json("post", f"/api/v1/namespaces/default/serviceaccounts/{name}/token", body=asked)
    config = json.loads(kubeconfig.read_text())
    config["users"][0]["user"] = {"token": token["status"]["token"]}
    (path := kubeconfig.with_name(f"kubeconfig-{name}")).write_text(json.dumps(config))
    return path


def tenant(kubeconfig: Path, namespace: str, role: str = "admin") -> Path:
    """Returns the kubeconfig of a user with a role in one namespace. No controller aggregates roles here."""
    kube, name = Kube(kubeconfig=str(kubeconfig)), f"{namespace}-{role}"
    put(kube, NAMESPACE.manifest({"name": namespace}))
    for manifest in render("--show-only=templates/user-rbac.yaml"):
        put(kube, manifest)
    for level in _ROLES[: _ROLES.index(role) + 1]:
        for part in kube.list(_CLUSTER_ROLE, label_selector=f"{_RBAC}/aggregate-to-{level}=true"):
            binding = {
                "metadata": {"namespace": namespace, "name": f"{name}-{part['metadata']['name']}"},
                "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": part["metadata"]["name"]},
                "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": name}],
            }
            put(kube, {"apiVersion": f"{_RBAC}/v1", "kind": "RoleBinding", **binding})
    return user(kubeconfig, name)


def run(kubeconfig: Path, *arguments: str) -> Result:
    return CliRunner().invoke(main, [*arguments, f"--kubeconfig={kubeconfig}"], catch_exceptions=False)
