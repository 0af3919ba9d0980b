"""Whether a language model can run on a GPU: its arithmetic, and its memory. Pure."""

import math
from collections import Counter

from enginefleet.api.gpunode import Gpu
from enginefleet.api.problem import Problem, Scope
from enginefleet.api.runtime import Runtime
from enginefleet.api.spec.accelerators import compute_capability_of
from enginefleet.api.spec.llm import CachedLayers, Checkpoint, LlmOptions
from enginefleet.diagnosis import Reason
from enginefleet.engine.llm.checkpoint.quantization import schemes_in
from enginefleet.engine.llm.planning.backend import tensorrt_llm_version
from enginefleet.engine.llm.planning.limits import LlmLimits, resolve_limits

_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_AMPERE = 80


def gpu_problem(checkpoint: Checkpoint, options: LlmOptions, runtime: Runtime, gpu: Gpu) -> Problem | None:
    limits, has = resolve_limits(checkpoint, options), f"{gpu.product} has {compute_capability_of(gpu.sm)}"
    if gpu.sm < _AMPERE and tensorrt_llm_version(runtime) >= (1,):
        message = f"TensorRT-LLM {runtime.tensorrt_llm_version} needs compute capability 8.0, and {has}"
        return Problem.of(Reason.UNSUPPORTED_SM, message, scope=Scope.CLASS)
    if gpu.memory_pools is False:
        message = f"the {'vGPU' if gpu.vgpu else 'GPU'} {gpu.product} has no CUDA memory pools"
        message += ", without which TensorRT-LLM does not load"
        return Problem.of(Reason.MEMORY_POOLS_UNSUPPORTED, message, scope=Scope.CLASS)
    if lacking := _why_dtype_unsupported(checkpoint, limits, gpu.sm):
        return Problem.of(Reason.DTYPE_NOT_ON_GPU, f"{lacking}, and {has}", scope=Scope.CLASS)
    if gpu.memory_mib and (needed := bytes_per_gpu(checkpoint, options)) > gpu.memory_mib << 20:
        whole = f"{checkpoint.parameters:,} parameters x {_BYTES[limits.dtype]} bytes"
        if checkpoint.weight_bytes:
            whole = f"{checkpoint.weight_bytes:,} bytes in {checkpoint.quantization}"
        return Problem.of(
            Reason.MODEL_DOES_NOT_FIT,
            f"each GPU needs {_mib(needed)}, and {gpu.product} has {gpu.memory_mib:,} MiB:"
            f" weights {_mib(_weight_bytes(checkpoint, limits))}"
            f" ({whole} / tensorParallelism {limits.tensor_parallelism})"
            f"{_describe_cache(checkpoint, limits)}",
            scope=Scope.CLASS,
        )
    return None


def bytes_per_gpu(checkpoint: Checkpoint, options: LlmOptions) -> int:
    """The weights and the smallest useful KV cache. Activations come on top, and only verification shows them."""
    limits = resolve_limits(checkpoint, options)
    cache = sum(tokens * size for tokens, size in _kv_cache(checkpoint, limits).items())
    return _weight_bytes(checkpoint, limits) + cache + _state_bytes(checkpoint, limits) * limits.max_batch_size


def _describe_cache(checkpoint: Checkpoint, limits: LlmLimits) -> str:
    cache, state, batch = _kv_cache(checkpoint, limits), _state_bytes(checkpoint, limits), limits.max_batch_size
    terms = " + ".join(f"{tokens:,} tokens x {size:,} bytes" for tokens, size in cache.items())
    words = f" + KV cache {_mib(sum(map(math.prod, cache.items())))} ({terms})" if cache else ""
    return words + (f" + recurrent state {_mib(state * batch)} (maxBatchSize {batch} x {state:,} bytes)" * bool(state))


def _why_dtype_unsupported(checkpoint: Checkpoint, limits: LlmLimits, sm: int) -> str | None:
    strictest_first = sorted(schemes_in(checkpoint.quantization).items(), key=lambda item: -item[1].first_sm)
    for name, scheme in strictest_first:
        if not scheme.first_sm <= sm <= (scheme.last_sm or sm):
            first, last = (compute_capability_of(end) if end else None for end in (scheme.first_sm, scheme.last_sm))
            upwards = "" if last == first else f" to {last}" if last else " or later"
            return f"enginefleet serves {name} on compute capability {first}{upwards}"
    return "bfloat16 needs compute capability 8.0" if limits.dtype == "bfloat16" and sm < _AMPERE else None


def _weight_bytes(checkpoint: Checkpoint, limits: LlmLimits) -> int:
    return (checkpoint.weight_bytes or checkpoint.parameters * _BYTES[limits.dtype]) // limits.tensor_parallelism


def _kv_cache(checkpoint: Checkpoint, limits: LlmLimits) -> Counter[int]:
    """By the number of tokens that layers keep, the bytes of one token in those layers."""
    cache, bits = Counter[int](), checkpoint.kv_cache_bits or 8 * _BYTES[limits.dtype]
    for kind in checkpoint.cached_layers:
        cache[limits.min_cached_tokens_within(kind.window)] += _values_per_token(kind, limits) * bits // 8
    return cache


def _values_per_token(kind: CachedLayers, limits: LlmLimits) -> int:
    heads = math.ceil(kind.kv_heads / limits.tensor_parallelism)  # too few are copied to every rank
    return 2 * kind.layers * heads * kind.head_size


def _state_bytes(checkpoint: Checkpoint, limits: LlmLimits) -> int:
    """For each request."""
    return (checkpoint.recurrent_state or 0) * _BYTES[limits.dtype] // limits.tensor_parallelism


def _mib(size: int) -> str:
    return f"{math.ceil(size / 2**20):,} MiB"
