"""Runs an FP16 graph on the CPU as a GPU would: each operator's result is rounded to FP16, and can overflow."""

from pathlib import Path

from enginefleet.engine.onnx.accuracy.error_origin import round_every_result
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_graph


class HalfPrecision:
    def __init__(self, path: Path) -> None:
        round_every_result(model := read_graph(path))
        self.infer = OnnxRuntimeSession(path, model, optimize=False).run
