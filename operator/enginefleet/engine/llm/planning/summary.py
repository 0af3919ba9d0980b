"""Describes an accepted checkpoint in the lines that `enginefleet validate` prints."""

import math

from enginefleet.api.spec.llm import Checkpoint, LlmOptions
from enginefleet.engine.llm.planning.backend import why_newer_runtime
from enginefleet.engine.llm.planning.gpu_fit import bytes_per_gpu


def summarize(checkpoint: Checkpoint, options: LlmOptions) -> list[str]:
    cached, count = sum(kind.layers for kind in checkpoint.cached_layers), checkpoint.parameters
    size = f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"
    lines = [
        f"checkpoint: {checkpoint.architecture or checkpoint.model_type};"
        f" layers: {checkpoint.layers}, of which {cached} with a KV cache;"
        f" about {size} parameters in {checkpoint.quantization or checkpoint.dtype}",
        f"memory of each GPU: at least {math.ceil(bytes_per_gpu(checkpoint, options) / 2**20):,} MiB",
    ]
    if cause := why_newer_runtime(checkpoint, options):
        lines.append(f"runtime: TensorRT-LLM 1.3 or later, for {cause}")
    return lines
