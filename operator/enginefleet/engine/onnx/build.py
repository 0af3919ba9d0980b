"""The build step of an ONNX model, run as a subprocess: `python -m enginefleet.engine.onnx.build`.

It prepares the graph and compiles one TensorRT plan, on the one GPU that is visible.
"""

import ctypes
import time
from collections.abc import Callable
from pathlib import Path

from enginefleet.engine.onnx.inputs.inline_samples import check_samples
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.onnx.profiles.buffers import buffer_bytes
from enginefleet.engine.step import run_task
from enginefleet.engine.task import (
    BUILT_FILE,
    DECISIONS_FILE,
    ENGINE_DIRECTORY,
    MODEL_FILE,
    NETWORK_FILE,
    PLAN_FILE,
    TIMING_CACHE_FILE,
    BuildResult,
    Network,
    Task,
    report_progress,
)
from enginefleet.engine.tensorrt.compiler import CompilerError, compile_plan


def build(task: Task, directory: Path, progress: Callable[[float, str], None] = report_progress) -> None:
    started = time.monotonic()
    options = task.revision.engine
    source = task.graph
    inputs = check_onnx_file(source)
    check_samples(inputs, task.revision.validation)

    progress(0, "Preparing the graph")
    decisions = prepare(source, options, directory, task.fixed_shapes, task.recipe)
    profiles, graph = decisions.profiles, directory / MODEL_FILE
    for plugin in task.revision.runtime.plugins:
        ctypes.CDLL(plugin.path, ctypes.RTLD_GLOBAL)
    timing_cache = directory / TIMING_CACHE_FILE
    timing_cache.touch()
    compiled = compile_plan(graph, profiles, options, timing_cache.read_bytes(), progress, verbose=task.verbose)

    buffers = buffer_bytes(graph, compiled.inputs, compiled.outputs, profiles)
    built = BuildResult(
        build_seconds=round(time.monotonic() - started, 1),
        weights_bytes=compiled.plan.nbytes,
        shares_weights=not any(tensor.is_dynamic for tensor in (*compiled.inputs, *compiled.outputs)),
        # Triton gives an instance one context for each profile, and TensorRT sizes each for the largest.
        instance_bytes=len(profiles) * compiled.activation_bytes + buffers,
    )
    network = Network(inputs=compiled.inputs, outputs=compiled.outputs)
    (engine := directory / ENGINE_DIRECTORY).mkdir(exist_ok=True)
    (engine / PLAN_FILE).write_bytes(compiled.plan)
    (engine / NETWORK_FILE).write_text(network.model_dump_json(by_alias=True))
    (engine / BUILT_FILE).write_text(built.model_dump_json(by_alias=True))
    (engine / DECISIONS_FILE).write_text(decisions.model_dump_json(by_alias=True))
    timing_cache.write_bytes(compiled.timing_cache)


if __name__ == "__main__":
    run_task(build, CompilerError)
