"""Chooses between TensorRT-LLM's TensorRT and PyTorch backends, or says why neither can serve a checkpoint."""

from enginefleet.api.runtime import Runtime
from enginefleet.api.source.fetch import IntendedUse
from enginefleet.api.spec.llm import Backend, Checkpoint, LlmOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.checkpoint.errors import unsupported
from enginefleet.engine.llm.checkpoint.families import ENGINE_FAMILIES, NEWER_ARCHITECTURES, PYTORCH_ARCHITECTURES
from enginefleet.engine.llm.checkpoint.quantization import schemes_in
from enginefleet.engine.llm.planning.limits import resolve_limits

_NEWER_VERSION = (1, 3)  # from this release on, TensorRT-LLM may have architectures that we do not list


def tensorrt_llm_version(runtime: Runtime) -> tuple[int, ...]:
    """Returns the major and minor version of the runtime's TensorRT-LLM."""
    return tuple(int(part) for part in (runtime.tensorrt_llm_version or "").split(".")[:2] if part.isdecimal())


def check_intent(checkpoint: Checkpoint, intent: IntendedUse) -> None:
    """Refuses a checkpoint that cannot be served with the intended options, protocol and runtimes.

    If no runtimes are given, it refuses only what every runtime would.
    """
    resolve_limits(checkpoint, intent.options)
    if intent.protocol == "openai" and checkpoint.visual_tokens:
        raise unsupported(f"serves {checkpoint.model_type} only with Triton's protocol: leave protocol out")
    choose_backend(checkpoint, intent.options, None)
    for runtime in intent.runtimes:
        choose_backend(checkpoint, intent.options, runtime)


def choose_backend(checkpoint: Checkpoint, options: LlmOptions, runtime: Runtime | None) -> Backend:
    """Returns the requested backend, or else the first that can serve the checkpoint on `runtime` (None for any)."""
    obstacles: dict[Backend, str | None] = {
        "tensorrt": _why_not_tensorrt(checkpoint, runtime),
        "pytorch": _why_not_pytorch(checkpoint, runtime),
    }
    allowed = [options.backend] if options.backend else list(obstacles)
    if chosen := next((backend for backend in allowed if not obstacles[backend]), None):
        return chosen
    causes = "; ".join(str(obstacles[backend]) for backend in allowed)
    other = "".join(f"; build.llm.backend: {name} would serve it" for name, why in obstacles.items() if not why)
    where = f"on TensorRT-LLM {runtime.tensorrt_llm_version}, " if runtime else ""
    raise Failure(Reason.UNSUPPORTED_MODEL, f"{where}{causes}{other}")


def why_newer_runtime(checkpoint: Checkpoint, options: LlmOptions) -> str | None:
    """Names what makes the checkpoint need TensorRT-LLM 1.3, or returns None if 1.2 can serve it."""
    if choose_backend(checkpoint, options, None) == "tensorrt":
        return None
    return (
        checkpoint.needs_newer_runtime if checkpoint.architecture in PYTORCH_ARCHITECTURES else checkpoint.architecture
    )


def _why_not_tensorrt(checkpoint: Checkpoint, runtime: Runtime | None) -> str | None:
    # A runtime has a TensorRT version only if its image has `trtllm-build`. The agent checks that.
    if runtime and not runtime.tensorrt_version:
        return "no engines are built, because that needs a runtime with 1.2"
    if not (family := ENGINE_FAMILIES.get(checkpoint.model_type)):
        return f"enginefleet builds engines for {', '.join(ENGINE_FAMILIES)}, not for {checkpoint.model_type}"
    if (name := checkpoint.quantization) and not (_is_read_by(name, "tensorrt") and family.in_llm_api):
        return f"enginefleet builds no engine from {checkpoint.model_type} in {name}"
    return checkpoint.not_for_engines and f"enginefleet builds no engine with {checkpoint.not_for_engines}"


def _why_not_pytorch(checkpoint: Checkpoint, runtime: Runtime | None) -> str | None:
    if (family := ENGINE_FAMILIES.get(checkpoint.model_type)) and not family.in_llm_api:
        return f"enginefleet serves {checkpoint.model_type} only as an engine"
    if (name := checkpoint.quantization) and not _is_read_by(name, "pytorch"):
        return f"the PyTorch backend reads {name} only as NVIDIA's Model Optimizer exports it"
    is_older, name = runtime and tensorrt_llm_version(runtime) < _NEWER_VERSION, checkpoint.architecture
    if name not in (None, *PYTORCH_ARCHITECTURES):
        if checkpoint.has_own_code and name not in NEWER_ARCHITECTURES:
            return f"enginefleet does not know {name} as built in, and the code that its auto_map names is never run"
        if is_older:
            return f"enginefleet does not know {name} in this release, and tries it on a runtime with 1.3 or later"
    if is_older and checkpoint.needs_newer_runtime:
        return f"enginefleet serves {checkpoint.needs_newer_runtime} only on a runtime with 1.3 or later"
    return None


def _is_read_by(quantization: str, backend: Backend) -> bool:
    return all(scheme.backend == backend for scheme in schemes_in(quantization).values())
