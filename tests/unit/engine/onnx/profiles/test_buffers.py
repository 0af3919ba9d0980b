"""The GPU memory and the request size that an engine's largest shapes need."""

import json
import os

import numpy as np
import pytest

from enginefleet.api.interface import Signature
from enginefleet.api.spec.repository import RepositoryModel
from enginefleet.engine.onnx.profiles.buffers import buffer_bytes
from enginefleet.engine.task import BuildResult
from enginefleet.engine.triton.repository import Launch
from enginefleet.engine.triton.request_size import largest_json_bytes
from enginefleet.serving.command import triton_command
from tests.onnx_models import normal, parse, save
from tests.unit.engine.specs import span, task, tensor

MIB = 1 << 20


def test_each_input_and_output_counts_at_its_largest_in_any_profile(tmp_path):
    model = parse(
        """g (float[n, t, 4] x) => (float16[a, b, c] pairs, float[d, e] rows, int64[3, f] found) {
            turned = Transpose<perm = [0, 2, 1]>(x) all = MatMul(x, turned) pairs = Cast<to = 10>(all)
            wide = MatMul(x, w) rows = Reshape(wide, shape) found = NonZero(x)
        }""",
        w=normal(4, 1000),
        shape=np.array([-1, 500]),
    )
    outputs = [tensor("pairs", -1, -1, -1, datatype="FP16"), tensor("rows", -1, 500)]
    outputs.append(tensor("found", 3, -1, datatype="INT64"))
    profiles = [{"x": span([1, 1, 4], largest)} for largest in ([64, 16, 4], [2, 256, 4])]

    size = buffer_bytes(save(model, tmp_path, external="weights"), [tensor("x", -1, -1, 4)], outputs, profiles)

    assert size == 64 * 16 * 4 * 4 + 2 * 256 * 256 * 2 + 64 * 16 * 1000 * 4 + 3 * 8


def test_each_model_of_a_repository_counts_with_its_own_instances(tmp_path):
    members = [
        RepositoryModel(name="small", backend="onnxruntime", instances=24),
        RepositoryModel(name="large", backend="onnxruntime"),
    ]
    plans = {
        "s": BuildResult(build_seconds=1, weights_bytes=10, shares_weights=False, instance_bytes=1),
        "l": BuildResult(build_seconds=1, weights_bytes=5000, shares_weights=False, instance_bytes=100),
    }
    keys = {"small/1": "s", "small/2": "s", "large/1": "l"}
    needed = BuildResult(build_seconds=2, plans=plans).needed_bytes(task(tmp_path, members=members).revision, keys)
    assert needed == 2 * 24 * 11 + 5100


def test_the_limit_holds_the_longest_json_of_the_largest_shapes():
    shape = [4, 3, 100, 100]
    compiled = Signature(
        inputs=[tensor("x", -1, 3, -1, -1)], outputs=[], accepted_shapes=[{"x": span([1, 3, 1, 1], shape)}]
    )
    carried = Signature(inputs=[tensor("x", -1, *shape[1:])], outputs=[], max_batch_size=shape[0])
    data = np.full(shape, -np.finfo(np.float32).tiny).tolist()
    longest = len(json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": data}]}))
    for model in (compiled, carried):
        assert longest < largest_json_bytes([Signature(inputs=[], outputs=[]), model]) < 2 * longest


def test_a_verified_engine_states_its_largest_request(verify_model):
    verified = verify_model(parse("g (float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }"), max_batch_size=64)
    assert verified.repository.launch.largest_request_bytes == MIB + 64 * 8 * 32


@pytest.mark.parametrize(
    ("usage", "mib", "flags"),
    [
        ("--http-max-input-size <integer>", 300, [f"--http-max-input-size={300 * MIB}"]),
        ("--http-max-input-size <integer>", 9000, [f"--http-max-input-size={2**31 - 1}"]),
        ("--http-max-input-size <integer>", 2, []),
        ("--http-thread-count <integer>", 300, []),
    ],
    ids=["raised", "at-most", "never-lowered", "before-25.06"],
)
def test_triton_gets_a_higher_limit_if_it_has_one(tmp_path, monkeypatch, usage, mib, flags):
    (tmp_path / "tritonserver").write_text(f"#!/bin/sh\necho '  {usage}' >&2\nexit 1\n")
    (tmp_path / "tritonserver").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    command = triton_command(Launch(largest_request_bytes=mib * MIB).to_json(), [], [])
    assert [flag for flag in command if "input-size" in flag] == flags
