"""The build step of a model repository, run as a subprocess: `python -m enginefleet.engine.model_repository.build`.

It compiles one plan for each served version of each ONNX model, and reuses the plans that have not changed.
"""

import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from enginefleet.engine.model_repository.graph_tasks import task_of, working_on
from enginefleet.engine.model_repository.served.backends import check_image_backends
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.engine.onnx import build as single
from enginefleet.engine.step import run_task
from enginefleet.engine.task import (
    BUILT_FILE,
    ENGINE_DIRECTORY,
    PLANS_DIRECTORY,
    TIMING_CACHE_FILE,
    BuildResult,
    Task,
    report_progress,
)
from enginefleet.engine.tensorrt.compiler import CompilerError


def build(task: Task, directory: Path) -> None:
    started, contents, options = time.monotonic(), read_repository(task.source), task.revision.models or {}
    check_image_backends(contents, options)
    (plans := directory / ENGINE_DIRECTORY / PLANS_DIRECTORY).mkdir(parents=True)
    for key, earlier in task.earlier_plans.items():
        shutil.copytree(earlier, plans / key)
    graphs = contents.compiled(options)
    for index, graph in enumerate(graphs):
        if (plan := plans / task.plan_keys[graph.name]).exists():
            print(f"{graph.name} has not changed, and keeps its plan")
            continue
        with working_on(graph, directory) as scratch:
            graph.check_compilable()
            with suppress(FileNotFoundError):
                (directory / TIMING_CACHE_FILE).rename(scratch / TIMING_CACHE_FILE)
            single.build(task_of(graph, task, scratch), scratch, partial(_report, graph.name, index, len(graphs)))
            (scratch / TIMING_CACHE_FILE).rename(directory / TIMING_CACHE_FILE)
            (scratch / ENGINE_DIRECTORY).rename(plan)

    results = {
        key: BuildResult.model_validate_json((plans / key / BUILT_FILE).read_bytes()) for key in task.plan_keys.values()
    }
    built = BuildResult(
        build_seconds=round(time.monotonic() - started, 1),
        instance_bytes=sum(result.instance_bytes for result in results.values()),
        plans=results,
    )
    (plans.parent / BUILT_FILE).write_text(built.model_dump_json(by_alias=True))


def _report(name: str, done: int, total: int, fraction: float, phase: str) -> None:
    report_progress((done + fraction) / total, f"{name}: {phase}")


if __name__ == "__main__":
    run_task(build, CompilerError)
