"""Small ONNX graphs, written in ONNX's own text format, and a real ResNet-18."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper


def parse(text: str, opset: int = 17, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "custom": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def small(text: str, opset: int = 17, **weights: object) -> onnx.ModelProto:
    """A graph without its name. Python's numbers and lists become FP32 or INT64, and some constants need no stating."""
    stock = {"w": normal(16, 16) / 4, "zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "last": [-1]}
    used = {name: value for name, value in stock.items() if re.search(rf"[( ]{name}[,)]", text)}
    arrays = {name: np.asarray(value) for name, value in (used | weights).items()}
    return parse(f"g {text}", opset, **{n: a.astype(np.float32) if a.dtype == float else a for n, a in arrays.items()})


def save(model: onnx.ModelProto, directory: Path, external: str | None = None) -> Path:
    """Write `model.onnx`, with its larger weights in the file `external` if that is given."""
    path = directory / "model.onnx"
    (directory / (external or path.name)).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=bool(external), location=external)
    return path


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def dense(batch: int | str = "batch") -> onnx.ModelProto:
    text = f"dense (float[{batch}, 32] x) => (float[{batch}, 16] y) {{ sum = MatMul(x, w) y = Tanh(sum) }}"
    return parse(text, w=normal(32, 16) / 8)


def encoder() -> onnx.ModelProto:
    """Takes what a BERT takes, with a vocabulary of 50, and also gives one score a row."""
    return parse(
        """encoder (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask,
                    int64[batch, tokens] token_type_ids) => (float[batch, tokens, 8] hidden, float[batch] score) {
            ids = Cast<to = 6>(input_ids)
            words = Gather(vocabulary, ids)
            types = Gather(segments, token_type_ids)
            sum = Add(words, types)
            mask = Cast<to = 1>(attention_mask)
            weights = Unsqueeze(mask, last)
            hidden = Mul(sum, weights)
            score = ReduceMean<axes = [1, 2], keepdims = 0>(hidden)
        }""",
        vocabulary=normal(50, 8),
        segments=normal(2, 8),
        last=np.array([2]),
    )


def segmenter() -> onnx.ModelProto:
    """Takes images of any size from 7 by 7 on."""
    text = "segmenter (float[batch, 3, h, w] image) => (float[batch, 4, a, b] map) { map = Conv(image, kernel) }"
    return parse(text, kernel=normal(4, 3, 7, 7))


def overflowing(gain: float = 1) -> onnx.ModelProto:
    """Weights, inputs and outputs all fit FP16. One value in between does not, and no single node gives that away.

    With a gain of 1 that takes OVERFLOWING_SAMPLES, which no build sees. With a gain of 8, any input does it.
    """
    return parse(
        """overflowing (float[batch, 32] x) => (float[batch, 32] y) {
            a = MatMul(x, up)
            b = MatMul(a, up)
            large = MatMul(b, up)
            y = MatMul(large, down)
        }""",
        up=normal(32, 32) * gain,
        down=normal(32, 32) / 100,
    )


OVERFLOWING_SAMPLES = {"samples": [{"x": {"shape": [1, 32], "data": [300] * 32}}]}


def unknown_operator() -> onnx.ModelProto:
    return parse("unknown (float[batch, 4] x) => (float[batch, 4] y) { y = custom.Frobnicate(x) }")


def resnet18(safetensors: Path) -> onnx.ModelProto:
    """From timm's weights, with batch normalization folded into the convolutions as PyTorch exports it."""
    stored, weights, nodes = _read_safetensors(safetensors), {}, []

    def node(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{operator}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolve(x: str, name: str, norm: str, stride: int = 1) -> str:
        scale = stored[f"{norm}.weight"] / np.sqrt(stored[f"{norm}.running_var"] + np.float32(1e-5))
        weights[name] = stored[f"{name}.weight"] * scale.reshape(-1, 1, 1, 1)
        weights[norm] = stored[f"{norm}.bias"] - stored[f"{norm}.running_mean"] * scale
        return node("Conv", x, name, norm, strides=[stride] * 2, pads=[weights[name].shape[-1] // 2] * 4)

    x = node("Relu", convolve("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in stored
        y = node("Relu", convolve(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2")
        skip = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = node("Relu", node("Add", y, skip))
    model = parse(
        f"""resnet18 (float[batch, 3, 224, 224] image) => (float[batch, 1000] logits) {{
            logits = Gemm<transB = 1>({node("Flatten", node("GlobalAveragePool", x))}, classes, bias)
        }}""",
        classes=stored["fc.weight"],
        bias=stored["fc.bias"],
        **weights,
    )
    for index, body in enumerate(nodes):
        model.graph.node.insert(index, body)
    return model


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    data = memoryview(content)[start:]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], "<f4").reshape(entry["shape"])
        for name, entry in json.loads(content[8:start]).items()
        if entry.get("dtype") == "F32"
    }
