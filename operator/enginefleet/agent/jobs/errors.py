"""Turns any exception in a job into a Problem, with the stage and the scope of the code that raised it."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from enginefleet.agent.watchdog import CancelledError
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.scopes import with_default_scope
from enginefleet.diagnosis import Failure, Reason

logger = logging.getLogger(__name__)

DISK_REASONS = (Reason.DISK_FULL, Reason.CACHE_NOT_WRITABLE)
COPY_REASONS = (Reason.SOURCE_UNAVAILABLE, Reason.SOURCE_TOO_SLOW)


class JobError(Exception):
    """A job's failure, with its stage and scope settled."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(str(problem))
        self.problem = problem


@contextmanager
def at_stage(stage: Stage, scope: Scope | None = None) -> Iterator[None]:
    """Reraises an exception as a JobError of this stage and scope. When these are nested, the innermost wins."""
    try:
        yield
    except (JobError, CancelledError):
        raise
    except Exception as error:
        raise JobError(problem_of(error, stage, scope)) from error


def problem_of(error: Exception, stage: Stage, scope: Scope | None = None) -> Problem:
    failure = _as_failure(error)
    # A failed fetch causes a new download or a compile, and neither fixes a fault of this node.
    if stage == Stage.FETCH and failure.reason not in COPY_REASONS:
        stage = Stage.CHECK
    return with_default_scope(Problem.from_failure(failure, stage, scope))


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(Reason.DISK_FULL, str(error))
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EIO):
        return Failure(Reason.CACHE_NOT_WRITABLE, str(error))
    logger.error("unexpected error", exc_info=error)
    return Failure(Reason.UNKNOWN, f"{type(error).__name__}: {error}")
