"""Two engines are compared through the real Triton."""

import pytest

from e2e.models import tiny
from e2e.simulation import gpus
from tests.onnx_models import encoder, save
from tests.serving.simulated_gpu import SimulatedGpu
from tests.unit.engine.comparison.test_step import TRIPLE, retrained, revision
from tests.unit.engine.specs import task


def built(directory, order):
    directory.mkdir(exist_ok=True)
    (node := SimulatedGpu(directory, gpus.l4())).build(order)
    return node, order.replace(engine=node.engine)


def test_two_engines_differ_as_much_as_their_graphs(tmp_path):
    _, old = built(tmp_path / "old", task(save(encoder(), tmp_path / "old/source").parent))
    source = save(retrained(encoder(), 0.2), tmp_path / "new/source").parent
    node, new = built(tmp_path / "new", task(source, engine={"precision": "fp16", "max_batch_size": 4}))

    engines = node.compare(new.replace(baseline=old))
    mixed = node.compare(new.replace(baseline=old.replace(engine=None)))

    assert engines.method == "both engines, through Triton"
    assert "graph on the CPU" in mixed.method
    assert engines.relative_error == pytest.approx(mixed.relative_error, rel=0.01)
    assert engines.relative_error > 0.1


@pytest.mark.long
def test_a_repositorys_engines_are_compared_and_its_python_is_not_run(tmp_path):
    _, old = built(tmp_path / "old", revision({}, tmp_path / "old/source"))
    node, new = built(tmp_path / "new", revision({"net/1/model.onnx": TRIPLE}, tmp_path / "new/source"))
    found = node.compare(new.replace(baseline=old))
    assert (found.relative_error, found.output, found.method) == (0.5, "net/y", "both engines, through Triton")


@pytest.mark.long
def test_an_input_without_more_axes_than_the_batch(tmp_path):
    _, old = built(tmp_path / "old", task(save(tiny.scored(), tmp_path / "old/source").parent))
    node, new = built(tmp_path / "new", old.replace(engine=None))
    assert node.compare(new.replace(baseline=old)).summary == "relative error 0, on generated inputs"
