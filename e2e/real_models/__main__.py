"""`python -m e2e.real_models [WORD...]` remakes the table in docs/project/tested.md, or the rows that match."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from e2e.cluster.shell import REPOSITORY
from e2e.harness import builder_cli
from e2e.images import product
from e2e.real_models.catalog import MODELS, RealModel
from e2e.real_models.table import Table, line
from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import Failure
from enginefleet.engine.arrays import shapes_of
from enginefleet.engine.onnx.accuracy.comparator import OutputComparator
from enginefleet.engine.onnx.accuracy.metrics.tolerance import default_tolerance, relative_error
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_inlined
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.profiles.from_spec import fits
from enginefleet.engine.task import MODEL_FILE
from tests.unit.engine.half import HalfPrecision

_COLUMNS = ("Model", "Kind", "From", "Derived profile", "Dynamic batching", "URI alone", "With FP16", "FP16's error")
_TABLE = Table(REPOSITORY / "docs/project/tested.md", _COLUMNS, [model.name for model in MODELS])


def row(model: RealModel, image: str, scratch: Path) -> str:
    path = model.file.path()

    def build(name: str, spec: dict | None) -> dict:
        answer = builder_cli.build(scratch / name, path, "--output=json", spec=spec, image=image).json
        for problem in answer["problems"]:
            print(f"{model.name}, {name}: {problem['reason']}: {problem['message']}", file=sys.stderr)
        return answer

    alone = build("alone", None)
    half = build("fp16", {"build": {"precision": "fp16"}}) if alone["valid"] else None
    profile, error = _in_fp16(model, path, scratch)
    batched = ("yes" if alone["dynamicBatching"] else "no") if alone["valid"] else ""
    return line(model.name, model.kind, model.file, profile, batched, _verdict(alone), _verdict(half), error)


def _in_fp16(model: RealModel, path: Path, scratch: Path) -> tuple[str, str]:
    """The derived profile, and the largest relative error of an output on the real input."""
    options = EngineOptions(precision="fp16")
    try:
        decisions = prepare(path, options, scratch)
    except Failure:
        return "", ""
    ranges = {}
    for name, shapes in decisions.profiles[0].items():
        axes = (str(low) if low == high else f"{low}-{high}" for low, high in zip(shapes.min, shapes.max, strict=True))
        ranges[name] = f"[{', '.join(axes)}]"
    profile = " ".join(dict.fromkeys(ranges.values()))
    if not model.real_input:
        return profile, ""
    inputs = dict(zip((tensor.name for tensor in check_onnx_file(path)), model.real_input(), strict=True))
    reference, engine = OnnxRuntimeSession(path), HalfPrecision(scratch / MODEL_FILE)
    expected, actual = reference.run(inputs), engine.infer(inputs)
    if any(actual[name].shape != expected[name].shape for name in expected):
        return profile, "another shape"
    error = np.max([relative_error(actual[name], expected[name]) for name in expected])
    notes = [] if fits(shapes_of(inputs), decisions.profiles[0]) else ["on an input outside the profile"]
    try:
        graph = read_inlined(path)
        comparison = OutputComparator(path, graph, default_tolerance(graph, options), in_fp16=True)
        comparison.check("the real input", inputs, expected, engine.infer, reference.run)
    except Failure as failure:
        print(f"{model.name}: {failure.message}", file=sys.stderr)
        notes.append("refused as a sample")
    return profile, ", ".join([f"{error:.2g}", *notes])


def _verdict(answer: dict | None) -> str:
    return "" if answer is None else "serves" if answer["valid"] else f"`{answer['problems'][0]['reason']}`"


def main(words: list[str]) -> None:
    image = product.builder_image()
    for model in MODELS:
        if not words or any(word.lower() in model.name.lower() for word in words):
            with TemporaryDirectory() as scratch:
                _TABLE.write(model.name, text := row(model, image, Path(scratch)))
            print(text, end="", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
