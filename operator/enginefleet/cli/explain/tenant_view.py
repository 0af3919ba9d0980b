"""Explains a model from its own status and pods, for a user who may not read nodes."""

from collections import defaultdict
from collections.abc import Sequence

from enginefleet.api.model_status import ClassStatus, ModelStatus
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.cli.explain.nodes import Explanation, explain_pods
from enginefleet.controller.views import Pod
from enginefleet.diagnosis import Reason

REMEDIES = {reason.value: reason.remedy for kind in (Reason, WaitReason) for reason in kind}


def explain_classes(status: ModelStatus) -> dict[str, Explanation]:
    return {entry.name: _explain_class(entry, status) for entry in status.gpu_classes}


def explain_own_nodes(pods: Sequence[Pod]) -> dict[str, Explanation]:
    """Explains the nodes that run one of the model's Triton pods."""
    by_node = defaultdict(list)
    for pod in pods:
        if pod.node and pod.is_live:
            by_node[pod.node].append(pod)
    return {node: explanation for node in sorted(by_node) if (explanation := explain_pods(by_node[node]))}


def _explain_class(entry: ClassStatus, status: ModelStatus) -> Explanation:
    summary = "has failed" if entry.state == "Failed" else f"is {entry.state.lower()}"
    is_fault = entry.reason is not None and entry.reason not in set(WaitReason)
    if entry.message and not is_fault:
        summary += f" ({entry.message})"
    if entry.copies.total:
        summary += f"; {entry.copies.available} of {entry.copies.total} nodes hold the engine"
    failure = status.last_failure_info
    if failure and (failure.gpu_class, failure.reason) == (entry.name, entry.reason):
        return Explanation(summary, [failure], has_log=failure.stage in (Stage.BUILD, Stage.VERIFY))
    if entry.reason and is_fault:
        problem = Problem(reason=entry.reason, message=entry.message or "", remedy=REMEDIES.get(entry.reason, ""))
        return Explanation(summary, [problem], has_log=entry.copies.failed > 0)
    return Explanation(summary)
