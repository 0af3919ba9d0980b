"""Turns `kubectl rollout restart` into a new release.

A Deployment would replace its pods by its own rules, which can lose replicas when no GPU is free. So the operator
undoes the edit to the Deployment's template, and rolls out a release with the same annotation.
"""

from enginefleet.api.model_status import History
from enginefleet.controller.decide.common.workload import Workload

RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"


def record_restart(history: History, workload: Workload) -> History:
    """Records the latest requested restart, which makes the target a new release."""
    asked = (asked for asked, _ in requested_restarts(workload).values())
    return history.replace(restarted_at=max(asked, default=history.restarted_at))


def requested_restarts(workload: Workload) -> dict[str, tuple[str, str | None]]:
    """Returns, by Deployment, the restart annotation in its template and the different one that its pods have."""
    found = {}
    for name, deployment in workload.deployments.items():
        asked = deployment.spec["template"]["metadata"].get("annotations", {}).get(RESTART_ANNOTATION)
        earlier = [
            pod.metadata.annotations.get(RESTART_ANNOTATION) for pod in workload.placed if pod.deployment == name
        ]
        if asked and (others := [value for value in earlier if value != asked]):
            found[name] = asked[:64], others[0]
    return found
