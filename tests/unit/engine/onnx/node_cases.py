"""`python -m tests.unit.engine.onnx.node_cases REPORT INDEX/COUNT [MODULE...]` runs `prepare` on ONNX's node tests.

It needs the simulated TensorRT, whose parser is NVIDIA's. It takes every COUNT-th test of those modules of
`onnx.backend.test.case.node`, or of all, and writes a line of JSON for each graph and precision.
"""

import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import tensorrt_bindings as trt
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as node_tests
from onnx.backend.test.case.test_case import TestCase

from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import Failure
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.task import MODEL_FILE

_WIDEST, _TESTED = 512, "tested"
# What Triton's TensorRT backend takes and gives.
_SERVABLE = set(
    map(TensorProto.DataType.Value, ["FLOAT", "FLOAT16", "BFLOAT16", "INT8", "UINT8", "INT32", "INT64", "BOOL"])
)


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    precisions: tuple = (None, "fp16")
    operator: str | None = None


def node_tests_of(modules: Sequence[str]) -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):
        for module in modules:  # each adds its tests as it is imported
            import_module(f"{node_tests.__name__}.{module}")
        return node_tests._NodeTestCases if modules else node_tests.collect_testcases()


def cases(test: TestCase) -> Iterator[Case]:
    given = (numpy_helper.to_array(a) if isinstance(a, TensorProto) else a for a in test.data_sets[0][0])
    arrays = [np.asarray(a) if isinstance(a, np.generic) else a for a in given]
    case = Case(test.name, test.model, dict(zip((v.name for v in test.model.graph.input), arrays, strict=True)))
    yield case
    if len(test.model.graph.node) == 1 and all(isinstance(array, np.ndarray) for array in arrays):
        floats = [array.dtype == np.float32 for array in arrays]
        forms = ["constant"] * any(floats) + ["shared", "computed"] * any(floats[1:])
        yield from (between_layers(case, operands) for operands in forms)


def between_layers(case: Case, operands: str) -> Case:
    """The node with a layer before and after it. Alone, it would gain nothing from FP16 and stay in FP32.

    Its other operands are `constant`, or `shared` with a node that stays in FP32, or `computed` by layers too.
    """
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, node, inputs = model.graph, model.graph.node.pop(), {}
    model.ir_version, node.name = max(model.ir_version, 4), _TESTED

    def layer(source: str, target: str, width: int) -> None:
        graph.initializer.append(numpy_helper.from_array(np.eye(width, dtype=np.float32), f"{target}/weights"))
        graph.node.append(helper.make_node("MatMul", [source, f"{target}/weights"], [f"{target}/sum"]))
        graph.node.append(helper.make_node("Tanh", [f"{target}/sum"], [target]))

    declared, results = list(graph.input), list(graph.output)
    graph.ClearField("input")
    for value in declared:
        name, array = value.name, case.inputs[value.name]
        is_float = array.dtype == np.float32
        has_layer = is_float and array.ndim and array.size and array.shape[-1] <= _WIDEST
        if not inputs or (has_layer and operands == "computed"):
            value.name = f"{name}/given" if has_layer else name
            graph.input.append(value)
            inputs[value.name] = array
            if has_layer:
                layer(value.name, name, array.shape[-1])
            continue
        graph.initializer.append(numpy_helper.from_array(array, name))
        if is_float and operands == "shared":
            graph.node.append(helper.make_node("Floor", [name], [f"{name}/floor"]))
            graph.output.append(helper.make_tensor_value_info(f"{name}/floor", TensorProto.FLOAT, array.shape))
    graph.node.append(node)
    for value in results:
        tensor = value.type.tensor_type
        if (
            tensor.elem_type == TensorProto.FLOAT
            and tensor.shape.dim
            and 0 < (width := tensor.shape.dim[-1].dim_value) <= _WIDEST
        ):
            layer(value.name, f"{value.name}/next", width)
            value.name += "/next"
    return Case(f"{case.name} with {operands} operands", model, inputs, ("fp16",), node.op_type)


class _Quiet(trt.ILogger):
    def log(self, severity, message) -> None:
        pass


class Judge:
    def __init__(self, directory: Path) -> None:
        self._directory, self._logger = directory, _Quiet()
        self._source, self._prepared = directory / "source.onnx", directory / MODEL_FILE
        self._builder = trt.Builder(self._logger)
        trt.init_libnvinfer_plugins(self._logger, "")

    def verdicts(self, case: Case) -> Iterator[dict]:
        onnx.save(case.model, self._source)
        parsed, expected = not self._parser_fault(self._source), answers(self._source, case.inputs)
        ran = not isinstance(expected, str)
        for precision in case.precisions if parsed or ran else ():
            verdict = {"name": case.name, "precision": precision}
            try:
                prepare(self._source, EngineOptions(precision=precision), self._directory)
            except Failure as failure:
                is_servable = parsed and _has_servable_types(case.model) and self._builds()
                yield verdict | {"fault" if is_servable else "refusal": f"{failure.reason}: {failure.message}"}
                continue
            except Exception as error:
                yield verdict | {"fault": repr(error)}
                continue
            fault = self._parser_fault(self._prepared) if parsed else None
            if ran and not fault:
                fault = self._answer_fault(case, expected, compare_values=not precision)
            yield verdict | {"fault": fault, "in_fp16": _in_fp16(case, self._prepared)}

    def _parse(self, path: Path):
        network = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        return network, parser, parser.parse_from_file(str(path))

    def _parser_fault(self, path: Path) -> str | None:
        _, parser, parsed = self._parse(path)
        return None if parsed else str(parser.get_error(0))

    def _builds(self) -> bool:
        network, _parser, _ = self._parse(self._source)
        return self._builder.build_serialized_network(network, self._builder.create_builder_config()) is not None

    def _answer_fault(self, case: Case, expected: list, compare_values: bool) -> str | None:
        if isinstance(actual := answers(self._prepared, case.inputs), str):
            return actual
        is_random = any(re.match("Random|Dropout", node.op_type) for node in case.model.graph.node)
        for got, wanted in zip(map(np.atleast_1d, actual), map(np.atleast_1d, expected), strict=True):
            if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
                return f"gives {got.dtype}{got.shape} in place of {wanted.dtype}{wanted.shape}"
            if compare_values and not is_random and not np.allclose(got, wanted, 1e-3, 1e-5, equal_nan=True):
                return "gives other values"
        return None


def answers(path: Path, inputs: dict) -> list | str:
    """ONNX Runtime's, or its complaint."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(path, options)
        ranks = {value.name: len(value.shape) for value in session.get_inputs()}
        return session.run(None, {n: np.atleast_1d(a) if ranks[n] and not np.ndim(a) else a for n, a in inputs.items()})
    except Exception as error:
        return str(error)


def _has_servable_types(model: onnx.ModelProto) -> bool:
    return {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)} <= _SERVABLE


def _in_fp16(case: Case, prepared: Path) -> str | None:
    """The operator under test, if the conversion reached it."""
    if not case.operator:
        return None
    graph = onnx.shape_inference.infer_shapes(onnx.load(prepared, load_external_data=False)).graph
    halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return case.operator if any(node.name == _TESTED and node.output[0] in halves for node in graph.node) else None


def main(report: str, share: str, *modules: str) -> None:
    index, count = map(int, share.split("/"))
    onnxruntime.set_default_logger_severity(4)
    with TemporaryDirectory() as directory, Path(report).open("w", buffering=1) as file:
        judge = Judge(Path(directory))
        for test in node_tests_of(modules)[index::count]:
            file.writelines(json.dumps(verdict) + "\n" for case in cases(test) for verdict in judge.verdicts(case))


if __name__ == "__main__":
    main(*sys.argv[1:])
