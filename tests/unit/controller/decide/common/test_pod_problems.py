"""How a pod's crash is diagnosed."""

import pytest

from enginefleet.api.problem import Stage
from enginefleet.controller.decide.common.pod_problems import reported_problem
from enginefleet.controller.views import Pod

EXIT = "Error: exit code 134"


@pytest.mark.parametrize(
    ("log", "evidence"),
    [
        ("", [EXIT]),
        ("a\nb\nc\nfree(): invalid pointer", ["b", "c", "free(): invalid pointer", EXIT]),
        ("a\nerror: the moon is full\nb", ["error: the moon is full", EXIT]),
    ],
)
def test_a_crash_with_no_error_line_is_shown_with_what_came_before_it(log, evidence):
    ended = {"terminated": {"exitCode": 134, "reason": "Error", "message": log}}
    status = {"phase": "Running", "containerStatuses": [{"name": "triton", "state": ended}]}
    pod = Pod.parse({"metadata": {"name": "p"}, "spec": {"containers": []}, "status": status})
    problem = reported_problem(pod, Stage.LOAD)
    assert problem.reason == "Unknown"
    assert problem.evidence == evidence
