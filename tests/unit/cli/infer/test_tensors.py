"""How `enginefleet infer` generates, reads and checks inputs."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.cli.infer.tensors import InputError, checked_request, example_request, read_inputs
from enginefleet.engine.llm.repository.ensemble import client_interface
from enginefleet.formats import FORMATS
from tests.unit.engine.specs import span

TENSORS = [{"name": "x", "datatype": "INT8", "shape": [-1, 2]}, {"name": "gain", "datatype": "FP16", "shape": [-1]}]
PROFILE = {"x": span([1, 2], [2, 2], [2, 2]), "gain": span([1], [2], [2])}
INTERFACE = Interface(inputs=TENSORS, outputs=[], max_batch_size=2, accepted_shapes=[PROFILE])
GOOD = {"x": [[1, 2]], "gain": [0.5]}


def sent(values):
    return {value.name: value.array.tolist() for value in values}


def example(format, interface, **spec):
    return sent(
        example_request(
            interface, FORMATS[format].example_values(ModelSpec(storage_uri="hf://a/b/c", **spec), interface)
        )
    )


def from_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return sent(checked_request(INTERFACE, read_inputs(path)))


@pytest.mark.parametrize(
    "content",
    [
        GOOD,
        {"x": [[1.0, 2.0]], "gain": 0.5},
        {"x": {"shape": [1, 2], "data": [1, 2]}, "gain": [[0.5]]},
        {"inputs": [{"name": "x", "shape": [1, 2], "data": [1, 2]}, {"name": "gain", "shape": [1, 1], "data": [0.5]}]},
        b"\xef\xbb\xbf" + json.dumps(GOOD).encode(),
        json.dumps(GOOD).encode("utf-16"),
    ],
)
def test_each_way_to_write_a_request(tmp_path, content):
    assert from_file(tmp_path / "in.json", content) == {"x": [[1, 2]], "gain": [[0.5]]}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is not JSON"),
        (b"\xff\xfe\xfd", "it is not JSON"),
        (b"[" * 100_000, "it is not JSON"),
        ([1], "an object of inputs by name"),
        (GOOD | {"y": 1}, "no input 'y', only: x, gain"),
        ({"x": [[1, 2]]}, "also needs: gain"),
        (GOOD | {"x": [1, 2]}, r"x has the shape \[2\], but the model takes \[-1, 2\], where -1 is any size"),
        (GOOD | {"x": [[1, 2]] * 3}, r"accepts \[1, 2\] to \[2, 2\]"),
        (GOOD | {"x": [[1, 2], [3]]}, "not a rectangular array"),
        (GOOD | {"x": {"shape": [2, 2], "data": [1]}}, "not a rectangular array"),
        (GOOD | {"x": {"data": [1]}}, "x has no 'shape'"),
        (GOOD | {"x": [["1", "2"]]}, "only numbers"),
        (GOOD | {"x": [[None, 10**30]]}, "only numbers"),
        (GOOD | {"x": [[1, 300]]}, "holds 300, which INT8 cannot"),
        (GOOD | {"x": [[1, 1.5]]}, "holds 1.5, which INT8 cannot"),
        (GOOD | {"gain": [1e6]}, "which FP16 cannot"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_request_that_the_model_would_refuse_or_misread(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        from_file(tmp_path / "in.json", content)


def test_an_npz_file_is_not_unpickled_or_unpacked_without_limit(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"not an \.npz file"):
        from_file(tmp_path / "in.npz", GOOD)
    np.savez(tmp_path / "in.npz", x=np.array([{}]))
    with pytest.raises(InputError, match="allow_pickle"):
        read_inputs(tmp_path / "in.npz")
    monkeypatch.setattr("enginefleet.cli.infer.tensors.LARGEST_REQUEST_BYTES", 1 << 20)
    np.savez_compressed(tmp_path / "in.npz", x=np.zeros(2 << 20, np.int8))
    with pytest.raises(InputError, match="has 2 MiB, and this command sends 1 at most"):
        read_inputs(tmp_path / "in.npz")


def test_the_example_has_the_specs_sample_at_the_smallest_shape():
    samples = [{"x": {"shape": [2, 2], "data": [5, 6, 7, 8]}}]
    assert example("onnx", INTERFACE, validation={"samples": samples}) == {"x": [[5, 6]], "gain": [[0]]}


@pytest.mark.parametrize(("images", "prompt"), [(0, "Once"), (1, "Once"), (3, "<image>\nOnce")])
def test_the_example_of_a_language_model_fills_what_its_interface_needs(images, prompt):
    limits = SimpleNamespace(images=images)
    request = example("tensorrt-llm", client_interface(SimpleNamespace(image_size=2), limits, engine=True))
    assert request.pop("text_input")[0].startswith(prompt)
    assert request == {"max_tokens": [16]} | ({"image_input": np.zeros((1, 3, 2, 2)).tolist()} if images else {})


def test_the_operator_and_the_agent_do_not_import_numpy():
    check = "import sys, enginefleet.cli.main; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
