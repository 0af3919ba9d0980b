"""`enginefleet cleanup`: removes what `helm uninstall` leaves behind."""

import time
from collections.abc import Callable
from pathlib import PurePosixPath

import click

from enginefleet.api.gpunode import GpuNode
from enginefleet.api.names import ROLE_LABEL, fingerprint
from enginefleet.api.schema import Json
from enginefleet.cli.cluster import read_gpu_nodes, with_cluster
from enginefleet.controller.decide.nodes import guard_changes, label_changes
from enginefleet.controller.decide.traffic.access import is_models_policy
from enginefleet.controller.election import LEASE_NAME
from enginefleet.controller.views import Node, OwnedObject, Role
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import DEPLOYMENT, GPU_NODE, INFERENCE_MODEL, LEASE, NETWORK_POLICY, NODE, POD, VOLUME, Kind

# The script's arguments are the runtimes' names. The directory of a runtime that was removed from the chart earlier is
# recognised by its layout. Anything else stays.
_WIPE = """
for runtime; do rm -rf -- "/cache/$runtime"; done
for directory in /cache/*; do
  [ -d "$directory/scratch" ] || continue
  for part in "$directory"/*; do
    case "${part##*/}" in engines | logs | revisions | scratch | sources | timing) ;; *) continue 2 ;; esac
  done
  rm -rf "$directory"
done
rm -f /cache/GPU-*.lock /cache/MIG-*.lock
"""


@click.command()
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option(
    "--image",
    help="Any image with sh and rm, for the pods that empty the caches. By default, the runtime's Triton image.",
)
@click.option("--timeout", default=600, show_default=True, help="Seconds to wait for each step.")
@with_cluster
def cleanup(kube: Kube, namespace: str, yes: bool, image: str | None, timeout: int) -> None:
    """Remove what `helm uninstall` leaves behind.

    Deletes every model, volume, NetworkPolicy, node label and cached file of enginefleet. The pods that empty the
    nodes' caches run in --namespace, which must allow host paths.
    """
    daemons = f"{ROLE_LABEL} in (operator,{Role.AGENT})"
    if any("deletionTimestamp" not in pod["metadata"] for pod in kube.list(POD, label_selector=daemons)):
        raise click.ClickException("the operator or an agent still runs and would undo this: `helm uninstall` first")
    models, gpu_nodes = list(kube.list(INFERENCE_MODEL)), read_gpu_nodes(kube)
    if not yes:
        click.confirm(
            f"Delete {len(models)} models in all namespaces, and the engines on {len(gpu_nodes)} nodes?", abort=True
        )

    _delete_all(kube, INFERENCE_MODEL)
    _delete_all(kube, POD, label_selector=f"{ROLE_LABEL}={Role.HOLDER}")
    _delete_all(kube, DEPLOYMENT, label_selector=f"{ROLE_LABEL}={Role.PLACEHOLDER}")
    _delete_all(kube, VOLUME, label_selector=ROLE_LABEL)
    _delete_all(kube, LEASE, field_selector=f"metadata.name={LEASE_NAME}")
    click.echo("Waiting for the pods to drain and the volumes to go")
    ours = f"{ROLE_LABEL},{ROLE_LABEL}!=cleanup"
    if not _wait_until(lambda: not any(any(kube.list(kind, label_selector=ours)) for kind in (POD, VOLUME)), timeout):
        raise click.ClickException(f"some remain: see `kubectl get pods,pv -A -l {ROLE_LABEL}`, then run this again")
    for policy in [*map(OwnedObject.parse, kube.list(NETWORK_POLICY, label_selector=ROLE_LABEL))]:
        key = (NETWORK_POLICY, policy.metadata.namespace, policy.metadata.name)
        if is_models_policy(key, policy):
            kube.delete(*key, policy.metadata.uid)

    nodes = {node.name: node for node in map(Node.parse, kube.list(NODE))}
    for node in nodes.values():
        changes = {"labels": label_changes(node, {}), "annotations": guard_changes(node, needed=False)}
        if any(changes.values()):
            kube.merge(NODE, "", node.name, {"metadata": changes})
    failed = _empty_caches(kube, namespace, [node for node in gpu_nodes if node.name in nodes], image, timeout)
    for gpu_node in gpu_nodes:
        if gpu_node.name not in failed:  # kept, so that the next run knows where the files are
            kube.delete(GPU_NODE, "", gpu_node.name, gpu_node.metadata.uid)
    if failed:
        raise click.ClickException(f"the cache was not emptied on {', '.join(failed)}. Run this again once they are up")
    click.echo("Done. `kubectl delete -f crds/` removes the two CRDs, which are all that is left.")


def _empty_caches(kube: Kube, namespace: str, nodes: list[GpuNode], image: str | None, timeout: int) -> list[str]:
    """Runs a pod on each node that deletes its cache, and returns the nodes where that did not succeed."""
    click.echo(f"Emptying the cache on {len(nodes)} nodes")
    selector = f"{ROLE_LABEL}=cleanup"
    _delete_all(kube, POD, label_selector=selector)
    for node in nodes:
        caches = {agent.cache_path: agent.runtime for agent in node.status.runtimes.values() if agent.cache_path}
        for cache, runtime in caches.items():
            kube.create(POD, _cleanup_pod(namespace, node, cache, image or runtime.triton_image))

    def not_in(*phases: str) -> list[str]:
        pods = kube.list(POD, namespace, label_selector=selector)
        return sorted({pod["spec"]["nodeName"] for pod in pods if pod["status"].get("phase") not in phases})

    _wait_until(lambda: not not_in("Succeeded", "Failed"), timeout)
    failed = not_in("Succeeded")
    _delete_all(kube, POD, label_selector=selector)
    return failed


def _cleanup_pod(namespace: str, node: GpuNode, cache: str, image: str) -> Json:
    container = {
        "name": "cleanup",
        "image": image,
        "command": ["sh", "-ec", _WIPE, "sh", *(PurePosixPath(name).name for name in node.status.runtimes)],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": "cache", "mountPath": "/cache"}],
    }
    spec = {
        "nodeName": node.name,
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
        "volumes": [{"name": "cache", "hostPath": {"path": cache, "type": "DirectoryOrCreate"}}],
    }
    prefix = f"enginefleet-cleanup-{fingerprint([node.name, cache], 8)}-"
    return POD.manifest({"namespace": namespace, "generateName": prefix, "labels": {ROLE_LABEL: "cleanup"}}, spec=spec)


def _delete_all(kube: Kube, kind: Kind, **selectors: str) -> None:
    for metadata in [found["metadata"] for found in kube.list(kind, "", **selectors)]:
        kube.delete(kind, metadata.get("namespace", ""), metadata["name"], metadata["uid"])


def _wait_until(is_done: Callable[[], bool], seconds: int) -> bool:
    deadline = time.monotonic() + seconds
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(1)
    return done
