"""Take into a model's history what was done to its Deployments outside a plan."""

from enginefleet.api.model_status import History, Roll
from enginefleet.api.names import RELEASE_LABEL
from enginefleet.controller.decide.workload import Workload

RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"


def catch_up(history: History, workload: Workload) -> History:
    asked = (asked for asked, _ in restarts(workload).values())
    return _one_release_a_deployment(history, workload).replace(restarted_at=max(asked, default=history.restarted_at))


def restarts(workload: Workload) -> dict[str, tuple[str, str | None]]:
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


def _one_release_a_deployment(history: History, workload: Workload) -> History:
    """Template 1 rolled two releases through one Deployment. The one that serves more keeps it."""
    new, old = history.deployed, history.last_good
    if not (new and old and new != old and new.template == old.template == 1):
        return history
    serving = [pod.metadata.labels.get(RELEASE_LABEL) for pod in workload.available]
    kept = max(old, new, key=lambda release: serving.count(release.id))
    return history.replace(deployed=kept, last_good=kept, roll=Roll())
