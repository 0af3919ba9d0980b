"""Choose between engines and PyTorch, or say why neither serves a checkpoint. Pure."""

from enginefleet.api.fetch import Intent
from enginefleet.api.llm import Backend, Checkpoint, LlmOptions
from enginefleet.api.runtime import Runtime
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.families import ARCHITECTURES, FAMILIES
from enginefleet.engine.llm.limits import resolve_limits
from enginefleet.engine.llm.quantisation import SCHEMES

_FIRST_UNLISTED = (1, 3)  # from here on a release may know architectures that ARCHITECTURES lacks


def version_of(runtime: Runtime) -> tuple[int, ...]:
    return tuple(int(part) for part in (runtime.tensorrt_llm_version or "").split(".")[:2] if part.isdecimal())


def check_intent(checkpoint: Checkpoint, intent: Intent) -> None:
    """Without runtimes, this refuses only what every runtime would."""
    resolve_limits(checkpoint, intent.options)
    if intent.protocol == "openai" and checkpoint.visual_tokens:
        message = (
            f"the OpenAI server gives no images to an engine, which {checkpoint.model_type} needs: leave protocol out"
        )
        raise Failure(Reason.UNSUPPORTED_MODEL, message)
    choose_backend(checkpoint, intent.options, None)
    for runtime in intent.runtimes:
        choose_backend(checkpoint, intent.options, runtime)


def choose_backend(checkpoint: Checkpoint, options: LlmOptions, runtime: Runtime | None) -> Backend:
    obstacles: dict[Backend, str | None] = {
        "tensorrt": _against_engines(checkpoint, runtime),
        "pytorch": _against_pytorch(checkpoint, runtime),
    }
    allowed = [options.backend] if options.backend else list(obstacles)
    if chosen := next((backend for backend in allowed if not obstacles[backend]), None):
        return chosen
    told = "; ".join(str(obstacles[backend]) for backend in allowed)
    other = "".join(f"; build.llm.backend: {name} would serve it" for name, why in obstacles.items() if not why)
    where = f"on TensorRT-LLM {runtime.tensorrt_llm_version}, " if runtime else ""
    raise Failure(Reason.UNSUPPORTED_MODEL, f"{where}{told}{other}")


def _against_engines(checkpoint: Checkpoint, runtime: Runtime | None) -> str | None:
    # The agent holds this against its image: it reports a TensorRT only where there is `trtllm-build`.
    if runtime and not runtime.tensorrt_version:
        return "no engines are built, which takes a runtime with 1.2"
    if not (family := FAMILIES.get(checkpoint.model_type)):
        return f"engines are built for {', '.join(FAMILIES)}, not for {checkpoint.model_type}"
    if (name := checkpoint.quantization) and (SCHEMES[name].backend != "tensorrt" or not family.in_llm_api):
        return f"no engine is built from {checkpoint.model_type} in {name}"
    return checkpoint.not_for_engines and f"an engine would ignore {checkpoint.not_for_engines}"


def _against_pytorch(checkpoint: Checkpoint, runtime: Runtime | None) -> str | None:
    if (family := FAMILIES.get(checkpoint.model_type)) and not family.in_llm_api:
        return f"{checkpoint.model_type} is served only as an engine"
    if (name := checkpoint.quantization) and SCHEMES[name].backend != "pytorch":
        return f"the PyTorch backend reads {name} only as NVIDIA's Model Optimizer exports it"
    if checkpoint.architecture in (None, *ARCHITECTURES):
        return None
    if checkpoint.has_own_code:
        return f"{checkpoint.architecture} is not built in, and the code that its auto_map names is never run"
    if runtime and version_of(runtime) < _FIRST_UNLISTED:
        return f"the PyTorch backend does not know {checkpoint.architecture}"
    return None
