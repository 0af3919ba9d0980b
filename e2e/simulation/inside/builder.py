"""The classes in which the stand-in bindings differ from TensorRT-RTX's."""

from typing import Any

import tensorrt_rtx_bindings as rtx

from ..plan import Header, Plan, Tensor
from . import faults, machine
from .timing_cache import TimingCache

_Severity = rtx.ILogger.Severity
_TRITON_TYPES = {"FLOAT": "FP32", "HALF": "FP16"}

# The file or bytes that each network was parsed from. The network is kept so that its id stays its own.
_sources: dict[int, tuple[rtx.INetworkDefinition, str | bytes]] = {}


class OnnxParser(rtx.OnnxParser):
    def __init__(self, network: rtx.INetworkDefinition, logger: rtx.ILogger) -> None:
        super().__init__(network, logger)
        self._network = network

    def parse_from_file(self, model: str) -> bool:
        _sources[id(self._network)] = (self._network, model)
        return super().parse_from_file(model)

    def parse(self, model: bytes, path: str | None = None) -> bool:
        _sources[id(self._network)] = (self._network, path or bytes(model))
        return super().parse(model, path)


class BuilderConfig:
    """Forwards to the real configuration, but for the timing cache, and remembers the profiles."""

    def __init__(self, real: rtx.IBuilderConfig, logger: rtx.ILogger, cache_owner: str) -> None:
        vars(self).update(real=real, logger=logger, cache_owner=cache_owner, cache=None, profiles=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.real, name, value)

    def add_optimization_profile(self, profile: rtx.IOptimizationProfile) -> int:
        index = self.real.add_optimization_profile(profile)
        if index >= 0:
            self.profiles.append(profile)
        return index

    def create_timing_cache(self, serialized_timing_cache: bytes) -> TimingCache:
        return TimingCache(self.cache_owner, bytes(serialized_timing_cache))

    def set_timing_cache(self, cache: TimingCache, ignore_mismatch: bool) -> bool:
        if cache.owner != self.cache_owner and not ignore_mismatch:
            self.logger.log(
                _Severity.ERROR,
                "IBuilderConfig::setTimingCache: Error Code 4: API Usage Error "
                f"(Timing cache header mismatch: {cache.owner}, expecting {self.cache_owner})",
            )
            return False
        if cache.entries:
            self.logger.log(_Severity.INFO, f"Loaded {len(cache.entries)} timing cache entries")
        vars(self)["cache"] = cache
        return True

    def get_timing_cache(self) -> TimingCache | None:
        return self.cache


class _Listener(rtx.ILogger):
    """Passes the compiler's log on, and notes the memory that it asks for."""

    def __init__(self, logger: rtx.ILogger) -> None:
        rtx.ILogger.__init__(self)
        self._logger, self.activation_bytes = logger, 0

    def log(self, severity: rtx.ILogger.Severity, message: str) -> None:
        if message.startswith("Total Activation Memory: "):
            self.activation_bytes = max(self.activation_bytes, int(message.split()[3]))
        self._logger.log(severity, message)


class Builder(rtx.Builder):
    def __init__(self, logger: rtx.ILogger) -> None:
        try:
            self._gpu = machine.visible_gpus()[0]
            machine.open_context()
        except machine.CudaError as error:
            logger.log(
                _Severity.ERROR,
                "createInferBuilder: Error Code 6: API Usage Error "
                f"(CUDA initialization failure with error: {error.code}. {error})",
            )
            raise TypeError("pybind11::init(): factory function returned nullptr") from None
        listener = _Listener(logger)
        super().__init__(listener)
        self._logger, self._version = listener, machine.tensorrt_version()

    def create_builder_config(self) -> BuilderConfig:
        owner = f"{self._gpu.name} with TensorRT {self._version}"
        return BuilderConfig(super().create_builder_config(), self._logger, owner)

    def build_serialized_network(self, network: rtx.INetworkDefinition, config: BuilderConfig) -> memoryview | None:
        target = _target(self._gpu.sm, self._version)
        if target is None:
            self._logger.log(
                _Severity.ERROR,
                "IBuilder::buildSerializedNetwork: Error Code 9: API Usage Error "
                f"(Target GPU SM {self._gpu.sm} is not supported by this TensorRT release.)",
            )
            return None
        if not faults.build_survives(self._gpu, self._logger, config.progress_monitor):
            return None
        config.num_compute_capabilities = 1
        config.set_compute_capability(target, 0)
        compiled = super().build_serialized_network(network, config.real)
        if compiled is None:
            return None
        if config.cache:
            config.cache.entries |= {network.get_layer(index).name for index in range(network.num_layers)}
        plan = self._package(network, config, memoryview(compiled).cast("B"))
        needed = plan.device_bytes + plan.header.activation_bytes
        return memoryview(plan.serialize()) if faults.tactics_fit(needed, self._logger) else None

    def _package(self, network: rtx.INetworkDefinition, config: BuilderConfig, compiled: memoryview) -> Plan:
        # Imported late: the real bindings load without ONNX.
        import onnx

        from .graph import carry_bf16_as_fp32, expose_fp16_overflow, round_differently, zero_out_of_range
        from .precisions import quantized_shares

        source = _sources[id(network)][1]
        model = onnx.load(source, format="protobuf") if isinstance(source, str) else onnx.load_from_string(source)
        quantized = quantized_shares(model)
        round_differently(model)
        zero_out_of_range(model)
        carry_bf16_as_fp32(model)
        fp16 = expose_fp16_overflow(model)
        inputs = dict(_describe(network.get_input(index)) for index in range(network.num_inputs))
        outputs = dict(_describe(network.get_output(index)) for index in range(network.num_outputs))
        profiles = [
            {name: _range(profile, name, tensor) for name, tensor in inputs.items()}
            for profile in config.profiles or [None]
        ]
        gpu, activation_bytes = self._gpu, self._logger.activation_bytes
        header = Header(gpu.sm, gpu.name, self._version, inputs, outputs, profiles, fp16, activation_bytes, quantized)
        return Plan(header, compiled, model.SerializeToString())


def _target(sm: int, version: str) -> rtx.ComputeCapability | None:
    """TensorRT-RTX has no Volta, so a V100's plan holds Ampere's code under a header that says SM 70."""
    release = tuple(map(int, version.split(".")[:2]))
    if sm >= 100 and release < (10, 8):
        return None
    return getattr(rtx.ComputeCapability, f"SM{80 if sm == 70 and release < (10, 5) else sm}", None)


def _describe(tensor: rtx.ITensor) -> tuple[str, Tensor]:
    datatype = _TRITON_TYPES.get(tensor.dtype.name, tensor.dtype.name)
    return tensor.name, Tensor(f"TYPE_{datatype}", list(tensor.shape))


def _range(profile: rtx.IOptimizationProfile | None, name: str, tensor: Tensor) -> list[list[int]]:
    if profile is None or -1 not in tensor.shape:
        return [tensor.shape] * 3
    return [list(shape) for shape in profile.get_shape(name)]
