"""Runs an ONNX graph on ONNX Runtime's CPU provider, which gives the answers that an engine is compared with."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, shapes_of
from enginefleet.engine.onnx.accuracy import batch_isolation
from enginefleet.engine.onnx.graph.loading import inlined, read_graph
from enginefleet.engine.onnx.graph.nms import has_nms, with_tensorrt_nms
from enginefleet.engine.onnx.graph.operator_support import plugin_nodes
from enginefleet.engine.onnx.graph.opsets import is_too_new, with_supported_opset
from enginefleet.engine.onnx.graph.quantization import computes_on_integers
from enginefleet.engine.onnx.graph.upcast import has_type, upcast_to_fp32
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.profiles.from_spec import ResolvedProfile

# A converted copy of a graph may take its inputs in another width.
_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(int32)": "int32", "tensor(int64)": "int64"}


class OnnxRuntimeSession:
    """A graph on ONNX Runtime, adapted to behave as it does under TensorRT and Triton."""

    def __init__(self, path: Path, edited: onnx.ModelProto | None = None, *, optimize: bool = True) -> None:
        """If `edited` is given, it runs in place of the graph at `path`, with that graph's external data."""
        self.is_edited = edited is not None
        graph = edited or read_graph(path)
        has_integer_kernels, edited = computes_on_integers(graph), _adapted(graph) or edited
        del graph  # ONNX Runtime reads its own copy of the weights
        options = onnxruntime.SessionOptions()
        # Fatal only: a failing input is often just a trial, and errors are raised anyway.
        options.log_severity_level = 4
        # Spinning threads, a memory arena and prepacked weights would take CPU and memory from this node's pods.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.enable_cpu_mem_arena = False
        # Integer kernels saturate on processors without VNNI. This setting prevents that, but can fail on a shared INT8
        # constant, so it is set only where needed.
        if has_integer_kernels:
            options.add_session_config_entry("session.x64quantprecision", "1")
        # Otherwise ONNX Runtime would also round the other input of a MatMul whose weights are quantized.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if edited:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        try:
            model = edited.SerializeToString() if edited else path
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            raise _unloadable(path, error) from error

    def run(self, inputs: Arrays, *, keep_scalars: bool = False) -> Arrays:
        """Runs one request. Scalars have the shape [1], as they do through Triton, unless `keep_scalars` is set."""
        names = [output.name for output in self._session.get_outputs()]
        scalars = {value.name for value in self._session.get_inputs() if not value.shape}
        feed = {name: a.reshape(()) if name in scalars and not keep_scalars else a for name, a in inputs.items()}
        types = {value.name: _TYPES.get(value.type) for value in self._session.get_inputs()}
        feed = {name: a.astype(types.get(name) or a.dtype, copy=False) for name, a in feed.items()}
        try:
            outputs = self._session.run(names, feed)
        except Exception as error:
            raise Failure(
                Reason.INVALID_SAMPLES,
                f"the original graph itself fails on inputs of shapes {shapes_of(inputs)}: {error}",
            ) from error
        return dict(zip(names, outputs if keep_scalars else map(np.atleast_1d, outputs), strict=True))

    def treats_rows_apart(self, sampler: Sampler, profile: ResolvedProfile) -> bool:
        """Whether the first axis is a batch in fact. It may also be time, or a list of boxes."""
        shapes = {name: [batch_isolation.TEST_ROWS, *shapes.opt[1:]] for name, shapes in profile.items()}
        return batch_isolation.treats_rows_apart(self.run, sampler, shapes)


def _adapted(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Returns the model in a form that ONNX Runtime runs as TensorRT would, or None if it has that form already."""
    has_bf16 = has_type(model, onnx.TensorProto.BFLOAT16)
    if not (has_bf16 or is_too_new(model) or has_nms(model)):
        return None
    model = with_supported_opset(model)
    if has_bf16:  # ONNX Runtime has few BF16 kernels, and takes no BF16 array
        model = upcast_to_fp32(inlined(model), onnx.TensorProto.BFLOAT16)
    return with_tensorrt_nms(model) if has_nms(model) else model


def _unloadable(path: Path, error: Exception) -> Failure:
    if nodes := plugin_nodes(read_graph(path)):
        message = f"ONNX has no {nodes}. If a TensorRT plugin supplies it, set validation.compareOutputs to false"
        return Failure(Reason.UNSUPPORTED_OPERATOR, message)
    complaint = " ".join(str(error).split())
    reason = Reason.UNSUPPORTED_OPERATOR if "NOT_IMPLEMENTED" in complaint else Reason.INVALID_GRAPH
    return Failure(reason, f"ONNX Runtime, which checks every engine, cannot load this graph: {complaint}")
