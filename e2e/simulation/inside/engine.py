"""Loads a simulated plan where TensorRT would load a real one, and computes with ONNX Runtime."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from .. import pass_time, plan
from . import machine, turns

_DESERIALIZE = "unable to create TensorRT engine: IRuntime::deserializeCudaEngine: Error Code"


class EngineError(Exception):
    pass


class Engine:
    def __init__(self, path: Path, *, is_first_instance: bool = True) -> None:
        try:
            gpu, *others = machine.visible_gpus()
            loaded = plan.read(path)
        except machine.CudaError as error:
            raise EngineError(f"unable to get number of CUDA devices: {error}") from None
        except FileNotFoundError:
            raise EngineError(f"unable to find '{path}' for model instance") from None
        except plan.DamagedPlanError as error:
            raise EngineError(f"{_DESERIALIZE} 1: Serialization (Serialization assertion {error})") from None
        self.header = loaded.header
        _check_compatible(self.header, gpu.sm, [other.sm for other in others])
        # Instances share the weights only of a plan that has no dynamic axis.
        is_static = not any(-1 in t.shape for t in (*self.header.inputs.values(), *self.header.outputs.values()))
        _occupy(loaded.device_bytes - len(loaded.compiled) * (is_static and not is_first_instance))
        self._grown_to = 0
        self._replayed: dict[tuple[tuple[int, ...], ...], list[np.ndarray]] = {}

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        # A plan of memory for each input shape would double what the largest one takes.
        options.enable_mem_pattern = False
        # Fused integer kernels round in other places than the graph says, and saturate on some processors.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if self.header.fp16:
            # Fusing constants would undo the graph's overflow checks.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(bytes(loaded.graph), options, ["CPUExecutionProvider"])
        self._output_bytes = dict.fromkeys(self.header.outputs, 0)
        for name, size in self._largest_outputs().items():
            self._hold_output(name, size)

    def run(self, inputs: Mapping[str, np.ndarray], rows: int, as_cuda_graph: bool) -> dict[str, np.ndarray]:
        self._grow(sum(array.size for array in inputs.values()))
        try:
            gpu = machine.visible_gpus()[0]
            results = self._session.run(list(self.header.outputs), inputs)
        except Exception as failure:  # ONNX Runtime's errors share no base class.
            raise EngineError(f"IExecutionContext::enqueueV3: Error Code 1: ({failure})") from None
        for name, result in zip(self.header.outputs, results, strict=True):
            self._hold_output(name, result.nbytes)
        if as_cuda_graph and gpu.stale_cuda_graphs:
            key = tuple(inputs[name].shape for name in self.header.inputs)
            self._replayed[key], results = results, self._replayed.get(key, results)
        whole, overlap = pass_time.engine_pass(rows, self.header.shares, as_cuda_graph=as_cuda_graph)
        turns.take(gpu.uuid, whole * gpu.pass_milliseconds / 1000, overlap * gpu.pass_milliseconds / 1000)
        distorted = (_distort(result, gpu.inference_error) for result in results)
        return dict(zip(self.header.outputs, distorted, strict=True))

    def _largest_outputs(self) -> dict[str, int]:
        """In bytes. The real backend allocates them as it loads. An axis that no input names counts once it is seen."""
        sizes = dict.fromkeys(self.header.outputs, 0)
        for profile in self.header.profiles:
            named = {
                label: size
                for value in self._session.get_inputs()
                for label, size in zip(value.shape, profile[value.name][-1], strict=False)
                if isinstance(label, str)
            }
            for value in self._session.get_outputs():
                tensor = self.header.outputs[value.name]
                labels = [*value.shape, *[None] * len(tensor.shape)]
                shape = [size if size >= 0 else named.get(labels[axis], 0) for axis, size in enumerate(tensor.shape)]
                sizes[value.name] = max(sizes[value.name], tensor.size(shape))
        return sizes

    def _hold_output(self, name: str, size: int) -> None:
        if (more := (size >> 20 << 20) - self._output_bytes[name]) > 0:
            try:
                machine.allocate(more)
            except machine.CudaError as error:
                raise EngineError(f"unable to allocate memory for output '{name}' for the model: {error}") from None
            self._output_bytes[name] += more

    def _grow(self, values: int) -> None:
        """Memory is taken when a shape first needs it and never given back, so what is free now promises nothing."""
        largest = max(sum(math.prod(sizes[-1]) for sizes in profile.values()) for profile in self.header.profiles)
        needed = self.header.activation_bytes * values // max(largest, 1) >> 20 << 20
        if needed > self._grown_to:
            try:
                machine.allocate(needed - self._grown_to)
            except machine.CudaError:
                cause = f"Error Code 2: OutOfMemory (Requested size was {needed} bytes.)"
                raise EngineError(f"IExecutionContext::enqueueV3: {cause}") from None
            self._grown_to = needed


def _occupy(size: int) -> None:
    try:
        machine.open_context()
    except machine.CudaError as error:
        raise EngineError(f"unable to set device for the model instance: CUDA error: {error}") from None
    try:
        machine.allocate(size)
    except machine.CudaError:
        raise EngineError(f"{_DESERIALIZE} 2: OutOfMemory (Requested size was {size} bytes.)") from None


def _check_compatible(header: plan.Header, sm: int, other_sms: list[int]) -> None:
    if header.version != (version := machine.tensorrt_version()):
        raise EngineError(
            f"{_DESERIALIZE} 6: API Usage Error (The engine plan file is not compatible with this version "
            f"of TensorRT, expecting library version {version} got {header.version}, please rebuild.)"
        )
    if header.sm != sm:
        raise EngineError(
            f"{_DESERIALIZE} 6: API Usage Error (The engine plan file is generated on an incompatible "
            f"device, expecting compute {sm / 10} got compute {header.sm / 10}, please rebuild.)"
        )
    if foreign := set(other_sms) - {sm}:
        raise EngineError(
            "unable to create TensorRT context: ICudaEngine::createExecutionContext: Error Code 1: Myelin "
            f"(Compiled assuming that device 0 was SM {sm}, but device 0 is SM {min(foreign)}.)"
        )


def _distort(values: np.ndarray, relative_error: float) -> np.ndarray:
    if not relative_error or values.dtype.kind != "f":
        return values
    signs = np.random.default_rng(0).choice([-1, 1], values.shape)
    return np.asarray(values * (1 + relative_error * signs), values.dtype)
