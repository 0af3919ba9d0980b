"""Compiles an ONNX graph with TensorRT 10 or 11. No other module calls TensorRT's builder."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorrt_bindings as trt

from enginefleet.api.interface import Tensor
from enginefleet.api.spec.build import EngineOptions, ShapeRange
from enginefleet.diagnosis import Failure, Reason, diagnose

_TRITON_TYPES = {"FLOAT": "FP32", "HALF": "FP16"}  # the other names agree
# TensorRT logs this for each profile. Asking the engine instead would mean loading it onto the GPU.
_ACTIVATIONS = re.compile(r"Total Activation Memory: ([0-9]+)")


class CompilerError(Exception):
    """TensorRT failed. The cause is in the lines that it logged before."""


@dataclass(frozen=True)
class CompiledPlan:
    """A serialized engine, with the updated timing cache and the network's inputs and outputs."""

    plan: memoryview
    timing_cache: memoryview
    inputs: list[Tensor]
    outputs: list[Tensor]
    activation_bytes: int
    """The activation memory of the profile that needs the most."""


class _Logger(trt.ILogger):  # type: ignore[misc]
    def __init__(self, verbose: bool = False, on_activations: Callable[[int], object] = lambda _: None) -> None:
        trt.ILogger.__init__(self)
        self._verbose, self._on_activations = verbose, on_activations

    def log(self, severity: Any, message: str) -> None:
        if found := _ACTIVATIONS.match(message):
            self._on_activations(int(found[1]))
        if self._verbose or severity != trt.ILogger.Severity.VERBOSE:
            letter = "E" if severity == trt.ILogger.Severity.INTERNAL_ERROR else severity.name[0]
            print(f"[TRT] [{letter}] {message}", flush=True)


class _Progress(trt.IProgressMonitor):  # type: ignore[misc]
    """Folds TensorRT's nested phases into one fraction. Their names vary by version, so none is relied on."""

    def __init__(self, report: Callable[[float, str], None]) -> None:
        trt.IProgressMonitor.__init__(self)
        self._report = report
        self._open: dict[str, tuple[int, int]] = {}
        self._furthest = 0.0

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self._open[phase_name] = (0, max(num_steps, 1))

    def step_complete(self, phase_name: str, step: int) -> bool:
        if phase_name in self._open:
            self._open[phase_name] = (step + 1, self._open[phase_name][1])
        fraction, share = 0.0, 1.0
        for done, steps in self._open.values():
            share /= steps
            fraction += done * share
        self._furthest = min(max(self._furthest, fraction), 1.0)
        self._report(self._furthest, phase_name)
        return True

    def phase_finish(self, phase_name: str) -> None:
        self._open.pop(phase_name, None)


def compile_plan(
    graph: Path,
    profiles: Sequence[Mapping[str, ShapeRange]],
    options: EngineOptions,
    timing_cache: bytes,
    report: Callable[[float, str], None],
    *,
    verbose: bool,
) -> CompiledPlan:
    """Builds a strongly typed engine. `report` gets the fraction that is done, and the current phase."""
    activations = [0]
    logger = _Logger(verbose, activations.append)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    # The parser owns the weights, so it must live until the build ends.
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        raise _parse_failure([str(parser.get_error(index)) for index in range(parser.num_errors)])
    _allow_unfused_attention(network)
    inputs = [_tensor(network.get_input(index)) for index in range(network.num_inputs)]
    outputs = [_tensor(network.get_output(index)) for index in range(network.num_outputs)]
    for index, tensor in enumerate(inputs):
        if network.get_input(index).is_shape_tensor:
            raise Failure(
                Reason.UNSUPPORTED_DATA_TYPE,
                f"the values of input {tensor.name!r} set the shapes of other tensors, which a profile here"
                " cannot describe: export it as a constant",
            )

    # The graph need not state its outputs' shapes, so an earlier check may have missed a scalar.
    if scalar := next((tensor for tensor in outputs if not tensor.shape), None):
        message = f"output {scalar.name!r} has no dimensions, which the graph does not state: export it with its shape"
        raise Failure(Reason.UNSUPPORTED_DATA_TYPE, message)

    config = _configure(builder, [tensor for tensor in inputs if tensor.is_dynamic], profiles, options)
    cache = config.create_timing_cache(timing_cache)
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, ignore_mismatch=False)
    progress = _Progress(report)
    config.progress_monitor = progress

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise CompilerError("TensorRT could not build the engine")
    timings = memoryview(config.get_timing_cache().serialize())
    return CompiledPlan(memoryview(plan), timings, inputs, outputs, max(activations))


def _parse_failure(errors: Sequence[str]) -> Exception:
    """Diagnoses the parser's own errors. They name the node and its operator, which its first log lines do not."""
    for error in errors:
        print(f"[TRT] [E] {error}", flush=True)
    # An error's first line has the node and its second the cause. The rest is what followed from that.
    diagnosis = diagnose([" ".join(error.splitlines()[:2]) for error in errors], failed=True)
    if diagnosis and diagnosis.reason is not Reason.UNKNOWN:
        return Failure.diagnosed(diagnosis)
    return CompilerError("TensorRT could not parse the graph")


def _allow_unfused_attention(network: Any) -> None:
    """Lets attention run unfused, since fused kernels exist only for some types, head sizes and GPUs.

    TensorRT still uses a fused kernel where it can.
    """
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type.name == "ATTENTION_INPUT":  # by name, since older releases lack the type
            layer.__class__ = trt.IAttentionInputLayer  # the bindings give every layer as its base class
            layer.attention.decomposable = True


def _configure(
    builder: Any, dynamic: Sequence[Tensor], profiles: Sequence[Mapping[str, ShapeRange]], options: EngineOptions
) -> Any:
    config = builder.create_builder_config()
    for ranges in profiles:
        profile = builder.create_optimization_profile()
        for tensor in dynamic:
            shapes = ranges[tensor.name]
            profile.set_shape(tensor.name, shapes.min, shapes.opt, shapes.max)
        if config.add_optimization_profile(profile) < 0:
            raise CompilerError("TensorRT refused an optimization profile")
    if options.precision:  # TF32 rounds as coarsely as FP16, which would undo keeping a node in FP32
        config.clear_flag(trt.BuilderFlag.TF32)
    if options.workspace_mib:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    return config


def _tensor(tensor: Any) -> Tensor:
    datatype = _TRITON_TYPES.get(tensor.dtype.name, tensor.dtype.name)
    return Tensor(name=tensor.name, datatype=datatype, shape=list(tensor.shape))
