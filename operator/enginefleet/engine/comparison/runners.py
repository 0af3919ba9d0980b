"""Runs one network of each revision: its engine through a local Triton, or else its prepared graph on the CPU."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx

from enginefleet.api.interface import Interface, Tensor
from enginefleet.api.spec.build import TritonOptions
from enginefleet.engine.arrays import Arrays, Infer
from enginefleet.engine.onnx.file_comparison import FileAsEngine
from enginefleet.engine.onnx.graph.loading import graph_inputs, read_inlined
from enginefleet.engine.onnx.graph.upcast import has_type
from enginefleet.engine.onnx.inputs.sample_files import numpy_type
from enginefleet.engine.onnx.interface import stored_decisions
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.task import MODEL_FILE, NETWORK_FILE, PLAN_FILE, BuildDecisions, Network, Task
from enginefleet.engine.triton.config import CONFIG_FILE, render_config
from enginefleet.engine.triton.repository import Repository
from enginefleet.engine.triton.server import ServedModel, serve

_LEAN = TritonOptions(instance_count=1, warmup=False, cuda_graphs=False)


@dataclass(frozen=True)
class Runner:
    """A network that is ready to answer."""

    infer: Infer
    inputs: list[Tensor]
    outputs: list[str]
    decisions: BuildDecisions


@contextmanager
def running(canary: Task, baseline: Task, directory: Path) -> Iterator[tuple[Runner, Runner]]:
    """Starts both networks. A task without an engine runs on the CPU."""
    tasks = {"canary": canary, "baseline": baseline}
    runners = {name: _on_cpu(task, directory / name) for name, task in tasks.items() if not task.engine}
    with ExitStack() as stack:
        if engines := {name: task for name, task in tasks.items() if task.engine}:
            runners |= stack.enter_context(_on_triton(engines, directory))
        yield runners["canary"], runners["baseline"]


def _on_cpu(task: Task, directory: Path) -> Runner:
    """Runs the graph that the compiler would get, so that a change of precision shows."""
    directory.mkdir()
    decisions = prepare(task.graph, task.revision.engine, directory, task.fixed_shapes, task.recipe)
    graph = read_inlined(directory / MODEL_FILE)
    outputs = [value.name for value in graph.graph.output]
    session = FileAsEngine(directory / MODEL_FILE, outputs, has_type(graph, onnx.TensorProto.FLOAT16), called="it")
    return Runner(session.infer, graph_inputs(graph), outputs, decisions)


@contextmanager
def _on_triton(tasks: Mapping[str, Task], directory: Path) -> Iterator[dict[str, Runner]]:
    """Serves the engines from one Triton, since a GPU in exclusive mode takes only one process."""
    (plans := directory / "plans").mkdir()
    interfaces = {}
    for name, task in tasks.items():
        assert task.engine
        (plans / name).symlink_to(task.engine / PLAN_FILE)
        network = Network.model_validate_json((task.engine / NETWORK_FILE).read_bytes())
        interfaces[name] = Interface(**dict(network), accepted_shapes=stored_decisions(task).profiles)
    repository = Repository(
        texts={f"{name}/{CONFIG_FILE}": render_config(name, found, _LEAN, {}) for name, found in interfaces.items()},
        engine_files={f"{name}/1/{PLAN_FILE}": name for name in tasks},
    )
    with serve(repository, next(iter(tasks.values())).replace(engine=plans), directory) as client:
        yield {
            name: Runner(
                partial(_in_own_types, ServedModel(client, name, found).infer, found.inputs),
                found.inputs,
                [tensor.name for tensor in found.outputs],
                stored_decisions(tasks[name]),
            )
            for name, found in interfaces.items()
        }


def _in_own_types(infer: Infer, tensors: list[Tensor], inputs: Arrays) -> Arrays:
    return infer({tensor.name: inputs[tensor.name].astype(numpy_type(tensor), copy=False) for tensor in tensors})
