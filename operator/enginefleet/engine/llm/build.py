"""Compiles a language model's engines. The agent runs it as `python -m enginefleet.engine.llm.build`."""

import shutil
import time
from pathlib import Path

from enginefleet.engine.llm import image
from enginefleet.engine.llm.build_commands import CONVERTED, build_commands, checkpoint_name
from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.directory import describe
from enginefleet.engine.llm.checkpoint.transformers4 import runtime_files
from enginefleet.engine.llm.planning.backend import choose_backend
from enginefleet.engine.llm.planning.limits import LlmLimits, resolve_limits
from enginefleet.engine.step import run_task
from enginefleet.engine.task import BUILT_FILE, ENGINE_DIRECTORY, BuildResult, Task, report_progress


def build(task: Task, directory: Path) -> None:
    started = time.monotonic()
    # Read the files again, since a description stored by an earlier release may lack settings that affect the engine.
    checkpoint, runtime = describe(task.source), task.revision.runtime
    backend = choose_backend(checkpoint, task.revision.engine.llm, runtime)
    limits = resolve_limits(checkpoint, task.revision.engine.llm)
    (engine := directory / ENGINE_DIRECTORY).mkdir()
    if backend == "tensorrt":
        _compile(checkpoint.model_type, limits, task, directory)
    else:
        print("The PyTorch backend loads the checkpoint itself: there is nothing to compile.")
    built = BuildResult(build_seconds=round(time.monotonic() - started, 1))
    (engine / BUILT_FILE).write_text(built.model_dump_json(by_alias=True))


def _compile(model_type: str, limits: LlmLimits, task: Task, directory: Path) -> None:
    source, steps = task.source, build_commands(model_type, limits, verbose=task.verbose)
    for step in steps:
        for path in step.needs:
            image.require(path, step.phase.lower())
    names = {f"{checkpoint_name(model_type)}/{name}": name for name in files.list_files(source)}
    runtime_files(source, names).write(directory, directory, source, Path.symlink_to)
    for index, step in enumerate(steps):
        report_progress(index / len(steps), step.phase)
        image.run(step.command, directory)
    shutil.rmtree(directory / CONVERTED)  # frees as much disk as the weights take, before the agent copies


if __name__ == "__main__":
    run_task(build, image.ToolError)
