"""Run a normalized graph on ONNX Runtime a few nodes at a time, so that every tensor can be looked at.

Memory holds one stretch of nodes with its weights, and the tensors that later nodes still read. Whatever the graph
has in FP16 is computed in FP32, which shows what it was meant to give.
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
_MAX_ROUNDS, _KEPT_SESSIONS = 1024, 4
# Work is counted in multiplications. Writing a value and looking at it, and starting a node, take about this many.
_WORK_OF_A_VALUE, _WORK_OF_A_NODE = 50, 4_000_000
_RANDOM = family("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
# Their last input is a shape, which may come from invented values. No request is chosen to make a tensor this large.
_FILLING, _MAX_VALUES = family("ConstantOfShape Expand"), 2**27
_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class UnrunnableError(Exception):
    """ONNX Runtime lacks an operator, or the graph does not take these values."""


@dataclass(frozen=True)
class NodeResult:
    node: onnx.NodeProto
    outputs: Values
    work: int


@dataclass(frozen=True)
class NodeEdits:
    """Each node is known by its first output."""

    rounded_inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Which of a node's inputs are rounded to FP16."""
    rounded_results: Set[str] = frozenset()
    indices: Mapping[str, Callable[[Array, Array], Array]] = field(default_factory=dict)
    """The Gather nodes that take other indices: a function of the table, rows first, and of the graph's indices."""


class _Chunk(NamedTuple):
    nodes: list[onnx.NodeProto]
    spent: list[str]
    """The tensors that no later node reads."""


class ChunkedExecutor:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._constants = model, constants_of(model)
        self._plans: dict[tuple[str, ...], list[_Chunk]] = {}
        self._session = lru_cache(_KEPT_SESSIONS)(_session)

    def run(self, inputs: Mapping[str, Array], edits: NodeEdits | None = None) -> Iterator[NodeResult]:
        """Every node that runs, also inside an If or a Loop. Raises UnrunnableError at the first that cannot."""
        values = {name: _widened(array) for name, array in inputs.items()}
        return self._graph(self._model.graph, values, edits or NodeEdits())

    def _graph(self, graph: onnx.GraphProto, values: Values, edits: NodeEdits) -> Iterator[NodeResult]:
        for nodes, spent in self._plan(graph, edits):
            if operator(nodes[0]) == "If":
                yield from self._branch(nodes[0], values, edits)
            elif operator(nodes[0]) == "Loop":
                yield from self._loop(nodes[0], values, edits)
            else:
                values |= self._compute(nodes, values, edits)
            for node in nodes:
                yield NodeResult(node, {name: values[name] for name in node.output if name}, self._work(node, values))
            for name in spent:
                del values[name]

    def _plan(self, graph: onnx.GraphProto, edits: NodeEdits) -> list[_Chunk]:
        if (key := (*map(key_of, graph.node[:1]), *edits.indices)) not in self._plans:
            plan = [_Chunk(nodes, []) for nodes in self._chunks(graph, edits)]
            own = {name for node in graph.node for name in node.output} - {"", *(value.name for value in graph.output)}
            last = {name: s for s in plan for node in s.nodes for name in (*node.output, *names_needed(node))}
            for name in own:
                last[name].spent.append(name)
            self._plans[key] = plan
        return self._plans[key] if graph.node else []

    def _chunks(self, graph: onnx.GraphProto, edits: NodeEdits) -> Iterator[list[onnx.NodeProto]]:
        nodes: list[onnx.NodeProto] = []
        products = weights = 0
        for node in graph.node:
            is_full = len(nodes) >= _CHUNK_NODES or products >= _CHUNK_PRODUCTS or weights >= _CHUNK_WEIGHTS
            starts = operator(node) in ("If", "Loop", *_FILLING) or key_of(node) in edits.indices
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
        state, rounds = [np.array(True) if condition is None else condition, *carried], []
        for turn in count() if limit is None else range(limit.item()):
            if condition is not None and not np.all(state[0]):
                break
            if turn == _MAX_ROUNDS:
                raise UnrunnableError(f"a loop has over {_MAX_ROUNDS} rounds")
            values.update(zip((value.name for value in body.input), map(np.asarray, (turn, *state)), strict=True))
            yield from self._graph(body, values, edits)
            results = [self._value(value.name, values) for value in body.output]
            state[:] = results[: len(state)]
            rounds.append(results[len(state) :])
        outputs = [*map(np.asarray, state[1:]), *map(np.stack, zip(*rounds, strict=True))]
        if len(outputs) != len(node.output):
            raise UnrunnableError("a loop has no rounds")
        values.update(zip(node.output, outputs, strict=True))

    def _compute(self, nodes: list[onnx.NodeProto], values: Values, edits: NodeEdits) -> Values:
        made = [name for node in nodes for name in node.output if name]
        needed = sorted({name for node in nodes for name in names_needed(node)} - {"", *made})
        feed = {name: self._value(name, values) for name in needed}
        if operator(nodes[0]) in _FILLING and math.prod(feed[nodes[0].input[-1]].ravel().tolist()) > _MAX_VALUES:
            raise UnrunnableError("a tensor would be too large")
        graph = onnx.GraphProto(name="stretch", output=[onnx.ValueInfoProto(name=name) for name in made])
        for node in nodes:
            graph.node.extend(_rewritten(node, edits, feed))
        try:
            for name, array in feed.items():
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, kind, None))
            model = onnx.ModelProto(graph=graph, ir_version=8, opset_import=self._model.opset_import)
            # A session that is kept would go on drawing, where a new one starts from its seed.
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
        return _widened(memory_mapped(self._constants[name]))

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


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def _rewritten(original: onnx.NodeProto, edits: NodeEdits, feed: Values) -> list[onnx.NodeProto]:
    node, key = onnx.NodeProto(), key_of(original)
    node.CopyFrom(original)
    node.ClearField("name")
    for given in (given for inner in inner_nodes(node) for given in inner.attribute):
        if given.name in ("to", "dtype") and given.i in _NARROW:
            given.i = TensorProto.FLOAT
        elif given.HasField("t"):
            given.t.CopyFrom(onnx.numpy_helper.from_array(_widened(memory_mapped(given.t))))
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
    """Without the Identity, ONNX Runtime may drop both casts."""
    return [
        helper.make_node("Cast", [source], [f"{target}/half"], to=TensorProto.FLOAT16),
        helper.make_node("Identity", [f"{target}/half"], [f"{target}/stored"]),
        helper.make_node("Cast", [f"{target}/stored"], [target], to=TensorProto.FLOAT),
    ]
