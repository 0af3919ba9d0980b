"""`enginefleet prepare` with FP16: its memory for a model of over 1 GB, and its time for ever more nodes."""

import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from e2e.harness.fleet import CLI

_MANIFEST = {
    "apiVersion": "enginefleet.dev/v1alpha1",
    "kind": "InferenceModel",
    "metadata": {"name": "bench"},
    "spec": {"storageUri": "https://models.example/model.onnx", "build": {"precision": "fp16"}},
}
_NODES_IN_A_BLOCK = 20


def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        inside, beside = (_prepare(Path(scratch), blocks=16, width=4096, external=e)[1] for e in (False, True))
        few, many = (_prepare(Path(scratch), nodes // _NODES_IN_A_BLOCK, width=16)[0] for nodes in (2_000, 20_000))
    return {"prepare_memory_ratio": max(inside, beside), "prepare_s": many, "prepare_growth": many / few}


def _prepare(scratch: Path, blocks: int, width: int, external: bool = False) -> tuple[float, float]:
    """The seconds that it takes, and its peak resident memory over the model's size."""
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        model = Path(directory, "model.onnx")
        # A child's peak starts at its parent's, so this process must never hold the model.
        writer = multiprocessing.get_context("spawn").Process(target=_write, args=(model, blocks, width, external))
        writer.start()
        writer.join()
        size = sum(file.stat().st_size for file in model.parent.iterdir())
        (manifest := Path(directory, "manifest.json")).write_text(json.dumps(_MANIFEST))
        started = time.monotonic()
        command = [CLI, "prepare", model, "-f", manifest, "--out", Path(directory, "out"), "--output=json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            answer = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
        assert answer["valid"], answer
        assert answer["dynamicBatching"]
        return time.monotonic() - started, usage.ru_maxrss * 1024 / size


def _write(path: Path, blocks: int, width: int, external: bool) -> None:
    """Residual blocks as exporters spell them: a norm in single steps, a layer, and shapes that are computed."""
    random, nodes = np.random.default_rng(0), []
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-6), "first": [0], "fours": [-1, 4]}
    graph = helper.make_graph([], "blocks", [helper.make_tensor_value_info("x", 1, ["batch", width])], [])

    def node(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{operator}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    x = "x"
    for block in range(blocks):
        constants[f"w{block}"] = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        constants[f"b{block}"] = random.standard_normal(width, np.float32)
        centred = node("Sub", x, node("ReduceMean", x, axes=[-1]))
        spread = node("Sqrt", node("Add", node("ReduceMean", node("Pow", centred, "two"), axes=[-1]), "epsilon"))
        h = node("Add", node("MatMul", node("Div", centred, spread), f"w{block}"), f"b{block}")
        shape = node("Shape", h)
        heads = node("Reshape", h, node("Concat", node("Gather", shape, "first"), "fours", axis=0))
        gates = node("Reshape", node("Transpose", node("Softmax", heads), perm=[0, 2, 1]), shape)
        x = node("Add", x, node("Mul", node("Tanh", node("Relu", h)), gates))
    assert len(nodes) == blocks * _NODES_IN_A_BLOCK
    graph.node.extend(nodes)
    graph.output.append(helper.make_tensor_value_info(x, 1, ["batch", width]))
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    for name in list(constants):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(constants.pop(name)), name))
    onnx.save(model, path, save_as_external_data=external, location="weights")
