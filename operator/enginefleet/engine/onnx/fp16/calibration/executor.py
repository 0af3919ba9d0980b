"""Runs a normalized graph on ONNX Runtime a few nodes at a time, so that every tensor can be inspected.

Memory holds one chunk of nodes with its weights, and the tensors that later nodes still read. FP16 and BF16 tensors are
computed in FP32, so that their true range shows.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper

from enginefleet.engine.onnx.graph.nodes import attribute, constants_of, inner_nodes, key_of, names_needed, operator
from enginefleet.engine.onnx.graph.operator_families import PRODUCTS, family
from enginefleet.engine.onnx.graph.weights import memory_mapped

Array = NDArray[Any]
Values = dict[str, Array]

_CHUNK_NODES, _CHUNK_PRODUCTS, _CHUNK_WEIGHTS = 48, 3, 2**24
_MAX_ITERATIONS, _KEPT_SESSIONS = 1024, 4
# Work is counted in multiplications. Writing and inspecting an element, and starting a node, cost about this many.
_WORK_OF_A_VALUE, _WORK_OF_A_NODE = 50, 4_000_000
_RANDOM = family("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
# Their last input is a shape, which may come from generated values. No chosen input shape needs a tensor this large.
_SIZED_BY_INPUT, _MAX_ELEMENTS = family("ConstantOfShape Expand"), 2**27
_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class UnrunnableError(Exception):
    """ONNX Runtime lacks an operator, or the graph rejects the input values."""


@dataclass(frozen=True)
class NodeResult:
    """The outputs of one execution of a node, with its estimated cost in multiplications."""

    node: onnx.NodeProto
    outputs: Values
    work: int


@dataclass(frozen=True)
class NodeEdits:
    """Changes to nodes for one run. Each node is identified by its key."""

    rounded_inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The indices of each node's inputs that are rounded to FP16."""
    rounded_results: Set[str] = frozenset()
    """The nodes whose first output is rounded to FP16."""
    indices: Mapping[str, Callable[[Array, Array], Array]] = field(default_factory=dict)
    """For a Gather, a function from its table (rows first) and its own indices to the indices to use instead."""


class _Chunk(NamedTuple):
    """Consecutive nodes that run in one ONNX Runtime session."""

    nodes: list[onnx.NodeProto]
    dead: list[str]
    """The tensors that no later node reads."""


class ChunkedExecutor:
    """Runs a graph in chunks. It interprets If and Loop itself, so that their bodies can be inspected too."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._constants = model, constants_of(model)
        self._schedules: dict[tuple[str, ...], list[_Chunk]] = {}
        self._session = lru_cache(_KEPT_SESSIONS)(_session)

    def run(self, inputs: Mapping[str, Array], edits: NodeEdits | None = None) -> Iterator[NodeResult]:
        """Yields the result of every node that runs. Raises UnrunnableError at the first that cannot."""
        values = {name: _as_fp32(array) for name, array in inputs.items()}
        return self._graph(self._model.graph, values, edits or NodeEdits())

    def _graph(self, graph: onnx.GraphProto, values: Values, edits: NodeEdits) -> Iterator[NodeResult]:
        for nodes, dead in self._schedule(graph, edits):
            if operator(nodes[0]) == "If":
                yield from self._branch(nodes[0], values, edits)
            elif operator(nodes[0]) == "Loop":
                yield from self._loop(nodes[0], values, edits)
            else:
                values |= self._compute(nodes, values, edits)
            for node in nodes:
                yield NodeResult(node, {name: values[name] for name in node.output if name}, self._work(node, values))
            for name in dead:
                del values[name]

    def _schedule(self, graph: onnx.GraphProto, edits: NodeEdits) -> list[_Chunk]:
        if (key := (*map(key_of, graph.node[:1]), *edits.indices)) not in self._schedules:
            schedule = [_Chunk(nodes, []) for nodes in self._chunks(graph, edits)]
            own = {name for node in graph.node for name in node.output} - {"", *(value.name for value in graph.output)}
            last = {name: s for s in schedule for node in s.nodes for name in (*node.output, *names_needed(node))}
            for name in own:
                last[name].dead.append(name)
            self._schedules[key] = schedule
        return self._schedules[key] if graph.node else []

    def _chunks(self, graph: onnx.GraphProto, edits: NodeEdits) -> Iterator[list[onnx.NodeProto]]:
        nodes: list[onnx.NodeProto] = []
        products = weights = 0
        for node in graph.node:
            is_full = len(nodes) >= _CHUNK_NODES or products >= _CHUNK_PRODUCTS or weights >= _CHUNK_WEIGHTS
            starts = operator(node) in ("If", "Loop", *_SIZED_BY_INPUT) or key_of(node) in edits.indices
            if nodes and (is_full or starts or operator(nodes[0]) in ("If", "Loop")):
                yield nodes
                nodes, products, weights = [], 0, 0
            nodes.append(node)
            products += operator(node) in PRODUCTS
            weights += sum(math.prod(self._constants[name].dims) for name in node.input if name in self._constants)
        if nodes:
            yield nodes

    def _branch(self, node: onnx.NodeProto, values: Values, edits: NodeEdits) -> Iterator[NodeResult]:
        body = attribute(node, "then_branch" if self._value(node.input[0], values).all() else "else_branch")
        yield from self._graph(body, values, edits)
        values.update(zip(node.output, [self._value(value.name, values) for value in body.output], strict=True))

    def _loop(self, node: onnx.NodeProto, values: Values, edits: NodeEdits) -> Iterator[NodeResult]:
        body = attribute(node, "body")
        limit, condition, *carried = (self._value(name, values) if name else None for name in node.input)
        state, iterations = [np.array(True) if condition is None else condition, *carried], []
        for iteration in count() if limit is None else range(limit.item()):
            if condition is not None and not np.all(state[0]):
                break
            if iteration == _MAX_ITERATIONS:
                raise UnrunnableError(f"a loop has over {_MAX_ITERATIONS} iterations")
            values.update(zip((value.name for value in body.input), map(np.asarray, (iteration, *state)), strict=True))
            yield from self._graph(body, values, edits)
            results = [self._value(value.name, values) for value in body.output]
            state[:] = results[: len(state)]
            iterations.append(results[len(state) :])
        outputs = [*map(np.asarray, state[1:]), *map(np.stack, zip(*iterations, strict=True))]
        if len(outputs) != len(node.output):
            raise UnrunnableError("a loop has no iterations")
        values.update(zip(node.output, outputs, strict=True))

    def _compute(self, nodes: list[onnx.NodeProto], values: Values, edits: NodeEdits) -> Values:
        made = [name for node in nodes for name in node.output if name]
        needed = sorted({name for node in nodes for name in names_needed(node)} - {"", *made})
        feed = {name: self._value(name, values) for name in needed}
        if (
            operator(nodes[0]) in _SIZED_BY_INPUT
            and math.prod(feed[nodes[0].input[-1]].ravel().tolist()) > _MAX_ELEMENTS
        ):
            raise UnrunnableError("a tensor would be too large")
        graph = onnx.GraphProto(name="chunk", output=[onnx.ValueInfoProto(name=name) for name in made])
        for node in nodes:
            graph.node.extend(_edited(node, edits, feed))
        try:
            for name, array in feed.items():
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, kind, None))
            model = onnx.ModelProto(graph=graph, ir_version=8, opset_import=self._model.opset_import)
            # A cached session would continue its random sequence, whereas a new one starts from the seed.
            is_random = any(node.op_type in _RANDOM for node in nodes)
            session = (_session if is_random else self._session)(model.SerializeToString())
            return dict(zip(made, map(np.asarray, session.run(made, feed)), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            raise UnrunnableError(" ".join(str(error).split())) from error

    def _value(self, name: str, values: Values) -> Array:
        if name in values:
            return values[name]
        if name not in self._constants:
            raise UnrunnableError(f"{name!r} is no plain tensor")
        return _as_fp32(memory_mapped(self._constants[name]))

    def _work(self, node: onnx.NodeProto, values: Values) -> int:
        size, terms = sum(values[name].size for name in node.output if name), 0
        if operator(node) in PRODUCTS and len(node.input) > 1:
            given = [values[n].shape if n in values else tuple(self._constants[n].dims) for n in node.input[:2]]
            terms = math.prod(given[1][1:]) if "Conv" in node.op_type else math.prod(given[0][-1:])
        return _WORK_OF_A_NODE + size * (_WORK_OF_A_VALUE + terms)


def _session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _as_fp32(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def _edited(original: onnx.NodeProto, edits: NodeEdits, feed: Values) -> list[onnx.NodeProto]:
    """Returns a copy of the node that computes in FP32, with the edits applied. New indices are added to `feed`."""
    node, key = onnx.NodeProto(), key_of(original)
    node.CopyFrom(original)
    node.ClearField("name")
    for given in (given for inner in inner_nodes(node) for given in inner.attribute):
        if given.name in ("to", "dtype") and given.i in _NARROW:
            given.i = TensorProto.FLOAT
        elif given.HasField("t"):
            given.t.CopyFrom(onnx.numpy_helper.from_array(_as_fp32(memory_mapped(given.t))))
    if node.op_type in _RANDOM and attribute(node, "seed") is None:  # so that every run draws the same
        node.attribute.append(helper.make_attribute("seed", float(zlib.crc32(key.encode()) % 2**20)))
    if key in edits.indices:
        table = np.moveaxis(feed[node.input[0]], attribute(node, "axis", 0), 0)
        feed[f"{key}/indices"] = edits.indices[key](table, feed[node.input[1]])
        node.input[1] = f"{key}/indices"
    inputs, rounds_result = edits.rounded_inputs.get(key, ()), key in edits.rounded_results
    if node.op_type == "Gather" and inputs:  # the rows that it picks are far fewer than the table's
        inputs, rounds_result = (), True
    nodes = []
    for index in inputs:
        nodes += _rounding(node.input[index], f"{key}/input{index}")
        node.input[index] = f"{key}/input{index}"
    if not rounds_result:
        return [*nodes, node]
    node.output[list(node.output).index(key)] = f"{key}/exact"
    return [*nodes, node, *_rounding(f"{key}/exact", key)]


def _rounding(source: str, target: str) -> list[onnx.NodeProto]:
    """Returns nodes that round a tensor to FP16 and back. Without the Identity, ONNX Runtime may drop both casts."""
    return [
        helper.make_node("Cast", [source], [f"{target}/half"], to=TensorProto.FLOAT16),
        helper.make_node("Identity", [f"{target}/half"], [f"{target}/stored"]),
        helper.make_node("Cast", [f"{target}/stored"], [target], to=TensorProto.FLOAT),
    ]
