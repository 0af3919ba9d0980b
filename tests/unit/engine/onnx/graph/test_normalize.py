"""`normalize`, and what must survive the conversion to onnx-ir and back."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes, defined_in
from enginefleet.engine.onnx.graph.normalize import normalize
from tests.onnx_models import normal, parse

X = np.array([-1, 2], np.float32)


def run(model: onnx.ModelProto, **inputs: object) -> list[float]:
    feed = {name: np.asarray(value) for name, value in inputs.items()}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0].tolist()


def test_nodes_are_sorted_and_constants_become_initializers():
    model = normalize(
        parse(
            "g (float[2] x) => (float[2] y) { y = Mul(h, two) h = Relu(x) two = Constant<value_float = 2.0>() }",
            unused=normal(2),
        )
    )
    assert [node.op_type for node in model.graph.node] == ["Relu", "Mul"]
    assert [tensor.name for tensor in model.graph.initializer] == ["two"]
    assert run(model, x=X) == [0, 4]


def test_sibling_branches_share_no_tensor_name_and_nodes_stay_unnamed():
    model = normalize(
        parse(
            """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
                then_branch = a () => (float[2] r) { r = Relu(x) },
                else_branch = b () => (float[2] r) { r = Neg(x) }> }"""
        )
    )
    assert [name for graph in all_graphs(model.graph) for name in defined_in(graph)] == ["c", "x", "y", "r", "r.2"]
    assert {node.name for node in all_nodes(model)} == {""}
    assert run(model, c=False, x=X) == [1, -2]


def test_a_branch_may_return_an_outer_initializer():
    model = parse(
        """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
            then_branch = a () => (float[2] w) {},
            else_branch = b () => (float[2] r) { r = Neg(x) }> }""",
        w=np.array([5, 6], np.float32),
    )
    assert run(normalize(model), c=True, x=X) == [5, 6]


def test_a_function_of_an_older_opset_is_converted_and_inlined():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17, "local": 1]>
        g (float[2] x) => (float[1, 2] y) { y = local.row(x) }
        <domain: "local", opset_import: ["": 12]>
        row (v) => (r) { r = Unsqueeze<axes = [0]>(v) }"""
    )
    assert run(normalize(model), x=X) == [[-1, 2]]


def test_a_sparse_initializer_is_kept():
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(np.float32([7]), "w"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    assert run(normalize(model), x=X) == [-1, 9]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a = Relu(x) b = Add(a, c) c = Neg(b) y = Abs(c)", "has a cycle, at or after Add 'b'"),
        ("y = Relu(x) y = Neg(x)", "Output 'y' is redeclared"),
        ("c = Constant<weight = 1>() y = Add(x, c)", "Unsupported constant node"),
    ],
)
def test_a_broken_graph_is_refused(body, words):
    with pytest.raises(Failure, match=words) as raised:
        normalize(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))
    assert raised.value.reason is Reason.CORRUPT_ONNX
