"""Runs work on several threads, each with the caller's context variables, which hold a download's network guard."""

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class ContextPool(ThreadPoolExecutor):
    def submit(self, work: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        return super().submit(contextvars.copy_context().run, work, *args, **kwargs)


def parallel_map(
    work: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int, stop: Callable[[], None] = lambda: None
) -> list[_Result]:
    """Maps `work` over the items. At the first failure, it starts no more, calls `stop`, and waits for the rest."""
    with ContextPool(at_once) as pool:
        jobs = [pool.submit(work, item) for item in items]
        for job in as_completed(jobs):
            if error := job.exception():
                pool.shutdown(wait=False, cancel_futures=True)
                stop()
                raise error
    return [job.result() for job in jobs]
