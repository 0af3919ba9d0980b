"""A graph is cut down to the outputs that its configuration lists."""

import numpy as np
import onnx
import pytest

from e2e.models.repositories import write
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.engine.model_repository.source.pruning import served_graph
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from tests.onnx_models import normal, parse, save

STATE = 'sequence_batching { state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 64 } }'


def graph_listing(directory, outputs, more=""):
    model = parse(
        """g (float[n, 64] x, float[n, 64] before, float[64, 64] v)
            => (float[n, 64] hidden, float[n, 64] y, float[n, 64] after) {
            hidden = MatMul(x, w)
            y = If(yes) <
                then_branch = a () => (float[n, 64] t) { t = Relu(hidden) },
                else_branch = b () => (float[n, 64] e) { e = Neg(hidden) }
            >
            mixed = MatMul(before, v)
            after = Add(mixed, x)
        }""",
        w=normal(64, 64),
        v=-normal(64, 64),
        yes=np.array(True),
    )
    listed = "".join(f'output {{ name: "{name}" }}' for name in outputs)
    write(directory, {"net/config.pbtxt": f'backend: "onnxruntime" max_batch_size: 2 {listed} {more}'})
    save(model, directory / "net/1", external="data/weights")
    return read_repository(directory).graphs[0]


def test_what_no_listed_output_needs_is_dropped_and_the_answer_stays(tmp_path):
    graph = graph_listing(root := tmp_path / "root", ["y"])

    path = served_graph(graph, root, tmp_path)

    pruned = onnx.load(path).graph
    assert [[item.name for item in items] for items in (pruned.input, pruned.output, pruned.initializer)] == [
        ["x", "before"],
        ["y"],
        ["w", "yes"],
    ]
    inputs = dict.fromkeys(("x", "before"), normal(2, 64))
    np.testing.assert_array_equal(
        OnnxRuntimeSession(path).run(inputs)["y"], OnnxRuntimeSession(root / graph.file).run(inputs)["y"]
    )


@pytest.mark.parametrize(
    ("outputs", "more", "kept"),
    [([], "", None), ([], STATE, None), (["after", "y", "hidden"], "", None), (["y"], STATE, ["y", "after"])],
)
def test_a_state_stays_and_so_does_all_where_nothing_is_listed(tmp_path, outputs, more, kept):
    assert graph_listing(tmp_path, outputs, more).kept_outputs == kept


def test_listing_other_outputs_needs_another_plan(tmp_path):
    listings = ([], ["y", "hidden", "after"], ["y"], ["hidden"])
    digests = [graph_listing(root := tmp_path / str(i), names).digest(root) for i, names in enumerate(listings)]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3
