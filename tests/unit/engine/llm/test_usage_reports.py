"""TensorRT-LLM's usage reports are off in builds and in verification. The launcher's tests cover the pods."""

import subprocess
import sys

from e2e.cluster.shell import REPOSITORY
from e2e.simulation.inside_llm.llm import USAGE_REPORT
from enginefleet.agent.sandbox.environment import subprocess_environment


def test_no_subprocess_of_the_agent_reports_usage(tmp_path):
    def log(environment):
        command = [sys.executable, "-c", "from e2e.simulation.inside_llm import llm; llm.report_usage()"]
        return subprocess.run(command, env=environment, cwd=REPOSITORY, capture_output=True, text=True, check=True)

    assert USAGE_REPORT in log({}).stderr
    assert USAGE_REPORT not in log(subprocess_environment([], tmp_path)).stderr
