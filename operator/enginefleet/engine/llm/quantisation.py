"""The quantised checkpoints that TensorRT-LLM takes, and the GPUs that have their arithmetic. Pure."""

from dataclasses import dataclass

from enginefleet.api.llm import Backend
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.files import Json


@dataclass(frozen=True)
class Scheme:
    bits: float
    """For each weight of a linear layer, scales included."""
    first_sm: int
    last_sm: int | None = None
    backend: Backend = "pytorch"


SCHEMES = {
    "FP8": Scheme(8, 89),
    "FP8_BLOCK_SCALES": Scheme(8, 90, 103),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(8, 90, 90),
    "NVFP4": Scheme(4.5, 100),
    "MXFP4": Scheme(4.25, 90),
    "W4A16_AWQ": Scheme(4.125, 80, 90),
    "W4A8_AWQ": Scheme(4.125, 89, 90),
    # As AutoAWQ and AutoGPTQ save them. Only the converters read those.
    "AWQ": Scheme(4.25, 80, 90, "tensorrt"),
    "GPTQ": Scheme(4.25, 80, 90, "tensorrt"),
}
_BY_STRATEGY = {("channel", "token"): "FP8_PER_CHANNEL_PER_TOKEN", ("block", "group"): "FP8_BLOCK_SCALES"}
MODEL_OPTIMIZER = "modelopt"


def scheme_of(stated: Json | None, exported: Json | None) -> str | None:
    """From `quantization_config` in config.json, and from the file that NVIDIA's Model Optimizer exports."""
    try:
        name = _exported(exported["quantization"]) if exported else _stated(stated) if stated else None
    except (LookupError, TypeError, AttributeError) as error:
        raise Failure(
            Reason.CORRUPT_CHECKPOINT, f"the settings of its quantisation are not whole: {error!r}"
        ) from error
    if name and name not in SCHEMES:
        message = f"the checkpoint is quantised with {name}, and TensorRT-LLM takes {', '.join(SCHEMES)}"
        raise Failure(Reason.UNSUPPORTED_MODEL, message)
    return name


def _exported(settings: Json) -> str | None:
    name = settings["quant_algo"]
    return {"fp8_pb_wo": "FP8_BLOCK_SCALES"}.get(name, name and str(name))


def _stated(settings: Json) -> str | None:
    match method := str(settings.get("quant_method", "an unnamed method")):
        case "modelopt":
            return _exported(settings)
        case "fp8":
            return (
                "FP8_BLOCK_SCALES"
                if settings.get("weight_block_size") == [128, 128]
                else "fp8 without 128 x 128 blocks"
            )
        case "mxfp4":
            return "MXFP4"
        case "compressed-tensors":
            return _compressed(settings["config_groups"]["group_0"])
        case "awq" | "gptq" if settings.get("bits") != 4:
            return f"{method} at {settings.get('bits')} bits"
        case "gptq":
            return "gptq with desc_act" if settings.get("desc_act") else "GPTQ"
        case "awq":
            return "AWQ" if (layout := str(settings.get("version", "gemm")).lower()) == "gemm" else f"awq for {layout}"
    return method


def _compressed(group: Json) -> str:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind, strategies = f"{weights.get('type')}{weights['num_bits']}", (weights["strategy"], inputs.get("strategy", ""))
    return (kind == "float8" and _BY_STRATEGY.get(strategies)) or f"compressed-tensors as {kind} by {strategies[0]}"
