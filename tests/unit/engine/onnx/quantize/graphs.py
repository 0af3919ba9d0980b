"""Small float graphs to quantize, with samples."""

from pathlib import Path

import numpy as np

from enginefleet.api.spec.build import EngineOptions, Validation
from enginefleet.engine.onnx.quantize.recipes import find_recipes
from enginefleet.engine.task import SAMPLES_FILE
from tests.onnx_models import parse, save

URI = {"samplesUri": "s3://models/samples.npz"}


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def perceptron(outlier: float = 0, output: str = "logits", opset: int = 17):
    """Four layers. The third also reads `outlier` in one channel, to which it gives no weight."""
    weights = {f"w{layer}": noise(32, 32, seed=layer + 1) / 6 for layer in range(4)}
    weights["w2"][0] = 0
    return parse(
        f"""g (float[n, 32] x) => (float[n, 32] {output}) {{
            [first] a = MatMul(x, w0)
            b = Tanh(a)
            [second] c = Gemm<transB = 1>(b, w1, bias)
            d = Tanh(c)
            e = Add(d, outlier)
            [third] f = MatMul(e, w2)
            h = Tanh(f)
            [fourth] {output} = MatMul(h, w3)
        }}""",
        opset,
        **weights,
        bias=noise(32) / 10,
        outlier=np.eye(32, dtype=np.float32)[0] * outlier,
    )


def convolutions():
    """A stem, a depthwise convolution, a residual block and a head with a transposed weight."""
    return parse(
        """g (float[n, 3, 12, 12] image) => (float[n, 10] logits) {
            [stem] a = Conv<pads = [1, 1, 1, 1]>(image, stem_weights, bias)
            b = Relu(a)
            [depthwise] c = Conv<pads = [1, 1, 1, 1], group = 16>(b, depthwise_weights)
            [block] d = Conv<pads = [1, 1, 1, 1]>(c, block_weights, bias)
            e = Add(d, b)
            f = GlobalAveragePool(e)
            h = Flatten(f)
            turned = Transpose(head_weights)
            [head] logits = MatMul(h, turned)
        }""",
        11,
        stem_weights=noise(16, 3, 3, 3, seed=1) / 5,
        depthwise_weights=noise(16, 1, 3, 3, seed=2) / 3,
        block_weights=noise(16, 16, 3, 3, seed=3) / 12,
        head_weights=noise(10, 16, seed=4) / 4,
        bias=noise(16) / 10,
    )


def with_samples(model, directory: Path, **samples: np.ndarray) -> Path:
    source = save(model, directory / "source")
    np.savez(source.with_name(SAMPLES_FILE), **(samples or {"x": noise(64, 32)}))
    return source


def recipe_of(source: Path, precision: str = "int8", options: dict | None = None, **limits: float):
    build, validation = EngineOptions(**options or {}), Validation(**URI, **limits)
    return find_recipes(source, build, validation, source.with_name(SAMPLES_FILE), [precision], source.parent)[
        precision
    ]
