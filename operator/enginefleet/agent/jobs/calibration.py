"""The job that works out on the CPU how to quantize a model, and the record of its results."""

import logging

from enginefleet.agent.cache.runtime_cache import CALIBRATION_LOG
from enginefleet.agent.jobs.engine_job import EngineJob
from enginefleet.agent.jobs.errors import DISK_REASONS
from enginefleet.agent.jobs.gpu_steps import GpuSteps
from enginefleet.agent.jobs.orders import OrderTracker
from enginefleet.api.calibration import Calibration, Recipe
from enginefleet.api.gpunode import AgentReport
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.revision import Revision
from enginefleet.diagnosis import Reason

logger = logging.getLogger(__name__)

_STEP_ATTEMPTS = 3


class CalibrationJob(EngineJob):
    """Copies the model and its samples, and runs the calibration step without a GPU."""

    calibration: Calibration | None = None

    @property
    def gives_way(self) -> bool:
        return not self.assigned.calibration_is_awaited

    @property
    def _log_name(self) -> str:
        return CALIBRATION_LOG

    def _run_steps(self, steps: GpuSteps) -> None:
        self.calibration = steps.calibrate(self._copier.required_source("the model"))


class CalibrationTracker(OrderTracker[Calibration]):
    def __init__(self, earlier: AgentReport | None) -> None:
        super().__init__({report.id: report.calibration for report in (earlier.calibrations if earlier else [])})

    def record(self, job: CalibrationJob) -> None:
        assignment = job.assigned.assignment
        if job.calibration:
            self._results[assignment.calibrate] = job.calibration
        elif problem := job.problem:
            logger.warning("%s: the calibration failed: %s", job.assigned, problem)
            if _is_final(problem, self._count_failure(assignment.calibrate, problem)):
                self._results[assignment.calibrate] = _failed(assignment.revision, problem)


def _is_final(problem: Problem, attempts: int) -> bool:
    """A copy or a disk may recover. The step does the same work each time, so it gets few tries, and one timeout."""
    if problem.stage != Stage.BUILD or problem.reason in DISK_REASONS:
        return False
    return not problem.transient or problem.reason == Reason.BUILD_TIMEOUT or attempts >= _STEP_ATTEMPTS


def _failed(revision: Revision, problem: Problem) -> Calibration:
    lasting = problem.replace(message=f"the calibration failed: {problem.message}", scope=Scope.MODEL, transient=False)
    recipes: dict[str, Recipe] = {precision: Recipe(problem=lasting) for precision in revision.quantized_precisions}
    return Calibration(key=revision.calibration_key, recipes=recipes)
