"""Prunes a graph to the outputs that its config.pbtxt lists. Triton's TensorRT backend refuses a plan with others."""

from collections.abc import Callable, Collection, MutableSequence
from pathlib import Path
from typing import TypeVar

import onnx

from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.onnx.graph.nodes import names_needed
from enginefleet.engine.onnx.graph.weights import load_structure, save
from enginefleet.engine.task import MODEL_FILE

_Item = TypeVar("_Item")


def served_graph(graph: ModelGraph, root: Path, scratch: Path) -> Path:
    """Returns the file to compile and to compare with: the graph's own, or a pruned copy under `scratch`."""
    if (outputs := graph.kept_outputs) is None:
        return root / graph.file
    (directory := scratch / "pruned").mkdir()
    model = load_structure(root / graph.file, spill := directory / "spilled")
    _prune(model.graph, outputs)
    save(model, directory / MODEL_FILE)
    spill.unlink()
    return directory / MODEL_FILE


def _prune(graph: onnx.GraphProto, outputs: Collection[str]) -> None:
    """Removes all that these outputs do not need. Unused inputs stay, since clients send them."""
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set[str](), set(outputs)
    while pending:
        needed.add(name := pending.pop())
        if name in producers:
            pending |= names_needed(producers[name]) - needed - {""}
    weights = {tensor.name for tensor in graph.initializer}
    _keep(graph.output, lambda value: value.name in outputs)
    _keep(graph.node, lambda node: not needed.isdisjoint(node.output))
    _keep(graph.input, lambda value: value.name in needed or value.name not in weights)
    _keep(graph.initializer, lambda tensor: tensor.name in needed)
    _keep(graph.sparse_initializer, lambda tensor: tensor.values.name in needed)
    _keep(graph.value_info, lambda value: value.name in needed)


def _keep(items: MutableSequence[_Item], is_kept: Callable[[_Item], bool]) -> None:
    for index in reversed(range(len(items))):
        if not is_kept(items[index]):
            del items[index]
