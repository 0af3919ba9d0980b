"""Take into a model's history what was done to its Deployments outside a plan."""

from enginefleet.api.model_status import History
from enginefleet.controller.decide.common.workload import Workload

RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"


def record_restart(history: History, workload: Workload) -> History:
    asked = (asked for asked, _ in requested_restarts(workload).values())
    return history.replace(restarted_at=max(asked, default=history.restarted_at))


def requested_restarts(workload: Workload) -> dict[str, tuple[str, str | None]]:
    """By Deployment, what `kubectl rollout restart` put into its template, and what its pods still have there.

    The Deployment would replace its pods by rules of its own, so that is taken back and a new release does it.
    """
    found = {}
    for name, deployment in workload.deployments.items():
        asked = deployment.spec["template"]["metadata"].get("annotations", {}).get(RESTART_ANNOTATION)
        earlier = [pod.metadata.annotations.get(RESTART_ANNOTATION) for pod in workload.only({name}).placed]
        if asked and (others := [value for value in earlier if value != asked]):
            found[name] = asked[:64], others[0]
    return found
