"""Whether a language model can run on a GPU: its arithmetic, and its memory. Pure."""

import math

from enginefleet.api.accelerators import compute_capability_of
from enginefleet.api.gpunode import Gpu
from enginefleet.api.llm import Checkpoint, LlmOptions
from enginefleet.api.problem import Problem, Scope
from enginefleet.api.runtime import Runtime
from enginefleet.diagnosis import Reason
from enginefleet.engine.llm.backend import version_of
from enginefleet.engine.llm.limits import Limits, resolve_limits
from enginefleet.engine.llm.quantisation import SCHEMES

_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_AMPERE = 80


def objection(checkpoint: Checkpoint, options: LlmOptions, runtime: Runtime, gpu: Gpu) -> Problem | None:
    limits, has = resolve_limits(checkpoint, options), f"{gpu.product} has {compute_capability_of(gpu.sm)}"
    if gpu.sm < _AMPERE and version_of(runtime) >= (1,):
        message = f"TensorRT-LLM {runtime.tensorrt_llm_version} needs compute capability 8.0, and {has}"
        return Problem.of(Reason.UNSUPPORTED_SM, message, scope=Scope.CLASS)
    if gpu.memory_pools is False:
        message = f"the {'vGPU' if gpu.vgpu else 'GPU'} {gpu.product} has no CUDA memory pools"
        message += ", without which TensorRT-LLM does not load"
        return Problem.of(Reason.MEMORY_POOLS_UNSUPPORTED, message, scope=Scope.CLASS)
    if lacking := _lacking_arithmetic(checkpoint, limits, gpu.sm):
        return Problem.of(Reason.DTYPE_NOT_ON_GPU, f"{lacking}, and {has}", scope=Scope.CLASS)
    weights, per_token = _weight_bytes(checkpoint, limits), _kv_bytes_per_token(checkpoint, limits)
    cache = per_token * limits.fewest_cached_tokens
    if gpu.memory_mib and weights + cache > gpu.memory_mib << 20:
        whole = f"{checkpoint.parameters:,} parameters x {_BYTES[limits.dtype]} bytes"
        if checkpoint.weight_bytes:
            whole = f"{checkpoint.weight_bytes:,} bytes in {checkpoint.quantization}"
        return Problem.of(
            Reason.MODEL_DOES_NOT_FIT,
            f"each GPU needs {_mib(weights + cache)}, and {gpu.product} has {gpu.memory_mib:,} MiB:"
            f" weights {_mib(weights)} ({whole} / tensorParallelism {limits.tensor_parallelism})"
            f" + KV cache {_mib(cache)} ({limits.fewest_cached_tokens:,} tokens x {per_token:,} bytes)",
            scope=Scope.CLASS,
        )
    return None


def bytes_per_gpu(checkpoint: Checkpoint, options: LlmOptions) -> int:
    """The weights and the smallest useful KV cache. Activations come on top, and only verification shows them."""
    limits = resolve_limits(checkpoint, options)
    return _weight_bytes(checkpoint, limits) + _kv_bytes_per_token(checkpoint, limits) * limits.fewest_cached_tokens


def _lacking_arithmetic(checkpoint: Checkpoint, limits: Limits, sm: int) -> str | None:
    if (scheme := SCHEMES.get(checkpoint.quantization or "")) and not scheme.first_sm <= sm <= (scheme.last_sm or sm):
        first, last = (compute_capability_of(end) if end else None for end in (scheme.first_sm, scheme.last_sm))
        upwards = "" if last == first else f" to {last}" if last else " or later"
        return f"{checkpoint.quantization} needs compute capability {first}{upwards}"
    return "bfloat16 needs compute capability 8.0" if limits.dtype == "bfloat16" and sm < _AMPERE else None


def _weight_bytes(checkpoint: Checkpoint, limits: Limits) -> int:
    return (checkpoint.weight_bytes or checkpoint.parameters * _BYTES[limits.dtype]) // limits.tensor_parallelism


def _kv_bytes_per_token(checkpoint: Checkpoint, limits: Limits) -> int:
    heads = math.ceil(checkpoint.kv_heads / limits.tensor_parallelism)  # too few are copied to every rank
    return 2 * checkpoint.layers * heads * checkpoint.head_size * _BYTES[limits.dtype]


def _mib(size: int) -> str:
    return f"{math.ceil(size / 2**20):,} MiB"
