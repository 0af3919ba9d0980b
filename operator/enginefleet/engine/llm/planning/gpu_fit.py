"""Checks whether a GPU has the compute capability and the memory that a language model needs."""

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

_DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_AMPERE = 80


def gpu_problem(checkpoint: Checkpoint, options: LlmOptions, runtime: Runtime, gpu: Gpu) -> Problem | None:
    """Returns why this GPU cannot run the model, or None if it can."""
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
        weights = f"{checkpoint.parameters:,} parameters x {_DTYPE_BYTES[limits.dtype]} bytes"
        if checkpoint.weight_bytes:
            weights = f"{checkpoint.weight_bytes:,} bytes in {checkpoint.quantization}"
        return Problem.of(
            Reason.MODEL_DOES_NOT_FIT,
            f"each GPU needs {_mib(needed)}, and {gpu.product} has {gpu.memory_mib:,} MiB:"
            f" weights {_mib(_weight_bytes(checkpoint, limits))}"
            f" ({weights} / tensorParallelism {limits.tensor_parallelism})"
            f"{_describe_cache(checkpoint, limits)}",
            scope=Scope.CLASS,
        )
    return None


def bytes_per_gpu(checkpoint: Checkpoint, options: LlmOptions) -> int:
    """Returns the memory for one GPU's share of the weights, the smallest useful KV cache and the recurrent state.

    Activations come on top, and only verification shows whether they fit.
    """
    limits = resolve_limits(checkpoint, options)
    cache = sum(tokens * size for tokens, size in _kv_cache(checkpoint, limits).items())
    return _weight_bytes(checkpoint, limits) + cache + _state_bytes(checkpoint, limits) * limits.max_batch_size


def _describe_cache(checkpoint: Checkpoint, limits: LlmLimits) -> str:
    cache, state, batch = _kv_cache(checkpoint, limits), _state_bytes(checkpoint, limits), limits.max_batch_size
    terms = " + ".join(f"{tokens:,} tokens x {size:,} bytes" for tokens, size in cache.items())
    text = f" + KV cache {_mib(sum(map(math.prod, cache.items())))} ({terms})" if cache else ""
    return text + (f" + recurrent state {_mib(state * batch)} (maxBatchSize {batch} x {state:,} bytes)" * bool(state))


def _why_dtype_unsupported(checkpoint: Checkpoint, limits: LlmLimits, sm: int) -> str | None:
    strictest_first = sorted(schemes_in(checkpoint.quantization).items(), key=lambda item: -item[1].first_sm)
    for name, scheme in strictest_first:
        if not scheme.first_sm <= sm <= (scheme.last_sm or sm):
            first, last = (compute_capability_of(end) if end else None for end in (scheme.first_sm, scheme.last_sm))
            upwards = "" if last == first else f" to {last}" if last else " or later"
            return f"enginefleet serves {name} on compute capability {first}{upwards}"
    return "bfloat16 needs compute capability 8.0" if limits.dtype == "bfloat16" and sm < _AMPERE else None


def _weight_bytes(checkpoint: Checkpoint, limits: LlmLimits) -> int:
    return (checkpoint.weight_bytes or checkpoint.parameters * _DTYPE_BYTES[limits.dtype]) // limits.tensor_parallelism


def _kv_cache(checkpoint: Checkpoint, limits: LlmLimits) -> Counter[int]:
    """Maps each number of cached tokens to the bytes of one token, summed over the layers that cache that many."""
    cache, bits = Counter[int](), checkpoint.kv_cache_bits or 8 * _DTYPE_BYTES[limits.dtype]
    for kind in checkpoint.cached_layers:
        cache[limits.min_cached_tokens(kind.window)] += _values_per_token(kind, limits) * bits // 8
    return cache


def _values_per_token(kind: CachedLayers, limits: LlmLimits) -> int:
    heads = math.ceil(kind.kv_heads / limits.tensor_parallelism)  # with more ranks than heads, heads are replicated
    return 2 * kind.layers * heads * kind.head_size


def _state_bytes(checkpoint: Checkpoint, limits: LlmLimits) -> int:
    """Returns the bytes of one request's recurrent state on one GPU."""
    return (checkpoint.recurrent_state or 0) * _DTYPE_BYTES[limits.dtype] // limits.tensor_parallelism


def _mib(size: int) -> str:
    return f"{math.ceil(size / 2**20):,} MiB"
