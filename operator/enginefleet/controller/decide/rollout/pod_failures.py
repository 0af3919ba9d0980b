"""Collects the failures of a release's Triton pods."""

from enginefleet.api.model_status import FailureInfo, History
from enginefleet.api.phases import phase_of
from enginefleet.api.problem import Stage
from enginefleet.controller.decide.common.pod_problems import pod_problem
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.views import Pod


def pod_failures(placement: Placement | None, history: History, workload: Workload) -> list[FailureInfo]:
    """Returns a failure for each scheduled pod of the placement's release that has one."""
    if not placement:
        return []
    own = workload.of(placement.release)
    # An evicted pod lingers after its replacement is up, so it counts only while it explains a missing pod.
    if phase_of(history).is_rolling_out:
        counts_ended = placement.release == history.deployed != history.last_good and not own.proven
    else:
        counts_ended = len(workload.available) < workload.replicas
    return [
        FailureInfo(**dict(problem), node=pod.node, gpu_class=_class_of(pod, placement))
        for pod in (own.pods if counts_ended else own.live)
        if pod.node and (problem := pod_problem(pod, workload.context, Stage.LOAD))
    ]


def _class_of(pod: Pod, placement: Placement) -> str | None:
    node = placement.nodes.get(pod.node)
    classes = [engine.gpu_class for engine in node.engines] if node else []
    reported = pod.termination_message and pod.termination_message.gpu_class
    return next((name for name in classes if len(classes) == 1 or name == reported), None)
