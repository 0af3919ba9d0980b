"""Explains a wrong output by following it back to the first tensor that went wrong.

An engine's inner tensors cannot be read. So the graph that was compiled is run on the CPU with each FP16 result rounded
as on a GPU, and its tensors are compared with the original's. The node that this names is the one to put in
`build.keepFp32`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from enginefleet.engine.arrays import Arrays
from enginefleet.engine.onnx.accuracy.metrics.criteria import Criteria
from enginefleet.engine.onnx.accuracy.metrics.tolerance import relative_error
from enginefleet.engine.onnx.accuracy.output_traits import traits_of
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_inlined
from enginefleet.engine.onnx.graph.nodes import all_graphs, names_read, node_name
from enginefleet.engine.onnx.graph.upcast import upcast_to_fp32

_SAMPLED_VALUES = 4096  # of each tensor; all tensors in full would not fit in memory
_LARGEST_FP16 = 65504
_NAMESPACE = "enginefleet"
ON_THE_CPU_IT_IS_RIGHT = (
    "On the CPU, the graph that was compiled gives the right answer, so look to TensorRT or this GPU"
)
_SUMMARY_OUTPUTS = ("size", "peak", "values")


@dataclass(frozen=True)
class _TensorSummary:
    """A tensor's number of values, its largest magnitude, and an even sample of its values."""

    size: int
    peak: float
    values: NDArray[Any]


def round_every_result(model: onnx.ModelProto) -> None:
    """Edits the model so that each FP16 result rounds and can overflow. Its session must not optimize the graph.

    On a CPU, ONNX Runtime computes a chain of FP16 operators in FP32. Two Identity nodes, which it does run in FP16,
    break the chain.
    """
    for graph in reversed(list(all_graphs(model.graph))):  # subgraphs first, since replacing a node copies them
        nodes = []
        for node in graph.node:
            nodes.append(node)
            for index, name in enumerate(node.output):
                if name and node.op_type != "Constant":
                    node.output[index] = f"{name}/{_NAMESPACE}/exact"
                    nodes.append(helper.make_node("Identity", [node.output[index]], [f"{name}/{_NAMESPACE}/stored"]))
                    nodes.append(helper.make_node("Identity", [f"{name}/{_NAMESPACE}/stored"], [name]))
        rewritten = onnx.GraphProto(node=nodes)
        graph.ClearField("node")
        graph.node.extend(rewritten.node)


def first_wrong_tensor(original: Path, prepared: Path, inputs: Arrays, output: str, tolerance: float) -> str:
    """Returns a sentence on where the error in `output` begins, or "" if there is nothing to say.

    Only an unbroken chain of wrong tensors counts, so a harmless difference, such as a mask's fill value, is not
    blamed.
    """
    model = read_inlined(original)
    traits = traits_of(model.graph)
    if traits.outputs[output].random is not None:
        return ""
    producers = {name: (index, node) for index, node in enumerate(model.graph.node) for name in node.output}
    expected = _summarize_tensors(original, inputs, rounded=False)
    actual = _summarize_tensors(prepared, inputs, rounded=True)

    faults, pending, seen = {}, [output], {output}
    while pending:
        if (name := pending.pop()) in actual and name in expected:
            if not (fault := _fault(actual[name], expected[name], tolerance)):
                continue
            faults[name] = fault
        earlier = {read for read in names_read(producers[name][1]) if read in producers} if name in producers else set()
        pending += earlier - seen
        seen |= earlier
    if not faults:
        if Criteria(tolerance).measure(actual[output].values, expected[output].values).fault():
            errors = {
                name: _error(actual[name], expected[name]) for name in producers if name in actual and name in expected
            }
            worst = max(errors, key=lambda name: errors[name])
            return (
                "On the CPU, the graph that was compiled has such an error too. The tensor that is furthest off is"
                f" {_describe(worst, producers[worst][1])}: it has relative error {errors[worst]:.3g}"
            )
        return ON_THE_CPU_IT_IS_RIGHT
    first = min(faults, key=lambda name: producers[name][0])
    index, node = producers[first]
    if index in traits.choices:  # a near tie, which explains nothing
        return ""
    return f"The first tensor that went wrong is {_describe(first, node)}: {faults[first]}"


def _describe(tensor: str, node: onnx.NodeProto) -> str:
    return f"{tensor!r}, from the {node.op_type} node {node_name(node)!r}"


def _error(actual: _TensorSummary, expected: _TensorSummary) -> float:
    """Returns the relative error, or 0 if the two cannot be compared."""
    is_alike = actual.values.shape == expected.values.shape and np.isfinite(actual.values).all()
    return relative_error(actual.values, expected.values) if is_alike else 0


def _fault(actual: _TensorSummary, expected: _TensorSummary, tolerance: float) -> str | None:
    if actual.size != expected.size:
        return f"it has {actual.size} values, not {expected.size}"
    if np.isfinite(expected.peak) and not (np.isfinite(actual.peak) and np.isfinite(actual.values).all()):
        beyond = f"it reaches {expected.peak:.3g}, and FP16 ends at {_LARGEST_FP16}"
        return beyond if expected.peak > _LARGEST_FP16 else "it has NaN or Inf"
    if actual.values.shape != expected.values.shape:
        return f"it has the shape {list(actual.values.shape)}, not {list(expected.values.shape)}"
    differing = np.flatnonzero(actual.values != expected.values)
    if differing.size and expected.peak < 2**23 and (expected.values == expected.values.round()).all():
        return f"it holds {actual.values.flat[differing[0]]:g} in place of {expected.values.flat[differing[0]]:g}"
    error = relative_error(actual.values, expected.values)
    return None if error <= tolerance else f"it has relative error {error:.3g}"


def _summarize_tensors(path: Path, inputs: Arrays, *, rounded: bool) -> dict[str, _TensorSummary]:
    model = read_inlined(path)
    names = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output if name]
    if rounded:
        round_every_result(model)
    else:
        model = upcast_to_fp32(model, TensorProto.FLOAT16)
    graph = model.graph
    constants = {
        "flat": [-1],
        "zero": np.zeros(1, np.float32),
        "steps": np.arange(_SAMPLED_VALUES),
        "picked": _SAMPLED_VALUES,
    }
    graph.initializer.extend(
        numpy_helper.from_array(np.array(v), f"{_NAMESPACE}/{name}") for name, v in constants.items()
    )
    model.ir_version = max(model.ir_version, 4)
    for name in names:
        graph.node.extend(_summary_nodes(name))
        graph.output.extend(onnx.ValueInfoProto(name=f"{name}/{_NAMESPACE}/{part}") for part in _SUMMARY_OUTPUTS)
    found = OnnxRuntimeSession(path, model, optimize=False).run(inputs)
    summaries = {}
    for name in names:
        size, peak, values = (found[f"{name}/{_NAMESPACE}/{part}"] for part in _SUMMARY_OUTPUTS)
        whole = found.get(name)  # only a graph output is there in full
        summaries[name] = _TensorSummary(size.item() - 1, peak.item(), values if whole is None else whole.astype(float))
    return summaries


def _summary_nodes(name: str) -> list[onnx.NodeProto]:
    """Returns the nodes that compute a tensor's summary.

    They use only operators that mean the same in every opset. The added zero keeps an empty tensor from failing them.
    """

    def node(operator: str, inputs: list[str], output: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(operator, inputs, [own(output)], **attributes)

    def own(part: str) -> str:
        return f"{name}/{_NAMESPACE}/{part}"

    return [
        node("Cast", [name], "wide", to=TensorProto.FLOAT),
        node("Reshape", [own("wide"), f"{_NAMESPACE}/flat"], "flat"),
        node("Concat", [own("flat"), f"{_NAMESPACE}/zero"], "padded", axis=0),
        node("Abs", [own("padded")], "sizes"),
        node("ReduceMax", [own("sizes")], "peak"),
        node("Size", [own("padded")], "size"),
        node("Mul", [f"{_NAMESPACE}/steps", own("size")], "stretched"),
        node("Div", [own("stretched"), f"{_NAMESPACE}/picked"], "places"),
        node("Gather", [own("padded"), own("places")], "values"),
    ]
