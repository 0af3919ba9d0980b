"""Reads a checkpoint's quantization settings, and lists the supported schemes with the GPUs that run them."""

from collections.abc import Iterable
from dataclasses import dataclass

from enginefleet.api.spec.llm import Backend
from enginefleet.engine.llm.checkpoint.errors import corrupt, unsupported
from enginefleet.engine.llm.checkpoint.files import LAYER_QUANTIZATION, QUANTIZATION, Json


@dataclass(frozen=True)
class QuantizationScheme:
    """Describes one quantization format: its size, its range of compute capabilities and its backend."""

    bits: float
    """The bits stored for each weight of a linear layer, scales included."""
    first_sm: int
    last_sm: int | None = None
    backend: Backend = "pytorch"
    is_newer: bool = False
    """Whether the scheme needs TensorRT-LLM 1.3."""


SCHEMES = {
    "FP8": QuantizationScheme(8, 89),
    "FP8_BLOCK_SCALES": QuantizationScheme(8, 90, 103),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantizationScheme(8, 90, 90),
    "MXFP8": QuantizationScheme(8.25, 100, is_newer=True),
    "NVFP4": QuantizationScheme(4.5, 100),
    "W4A8_NVFP4_FP8": QuantizationScheme(4.25, 100),
    "W4A16_NVFP4": QuantizationScheme(4.5, 80, is_newer=True),
    "MXFP4": QuantizationScheme(4.25, 90),
    "W4A8_MXFP4_FP8": QuantizationScheme(4.25, 100),
    "W4A8_MXFP4_MXFP8": QuantizationScheme(4.25, 100),
    "W4A16_AWQ": QuantizationScheme(4.125, 80, 90),
    "W4A8_AWQ": QuantizationScheme(4.125, 89, 90),
    # AutoAWQ and AutoGPTQ save these two, and only the engine converters read them.
    "AWQ": QuantizationScheme(4.25, 80, 90, "tensorrt"),
    "GPTQ": QuantizationScheme(4.25, 80, 90, "tensorrt"),
}
_ALIASES = {"FP8_PB_WO": "FP8_BLOCK_SCALES", "W4A16_MXFP4": "MXFP4"}
_BY_STRATEGY = {
    ("float8", "channel", "token"): "FP8_PER_CHANNEL_PER_TOKEN",
    ("float8", "block", "group"): "FP8_BLOCK_SCALES",
    ("float4", "tensor_group", "tensor_group"): "NVFP4",
    ("float4", "group", None): "MXFP4",
}
_CACHE_BITS = {"FP8": 8, "NVFP4": 4}
_MODEL_OPTIMIZER, _MIXED, _SEPARATOR = "modelopt", "MIXED_PRECISION", "+"


@dataclass(frozen=True)
class QuantizationConfig:
    """Says how one checkpoint is quantized."""

    schemes: frozenset[str] = frozenset()
    """The names of its schemes: several in mixed precision, and none if only the KV cache is quantized."""
    cache_bits: int | None = None
    newer_form: str | None = None
    """A description of what only TensorRT-LLM 1.3 can read, if there is any such thing."""

    @property
    def name(self) -> str | None:
        return _SEPARATOR.join(sorted(self.schemes)) or None


def schemes_in(name: str | None) -> dict[str, QuantizationScheme]:
    """Returns the schemes that a value of `Checkpoint.quantization` names."""
    return {part: SCHEMES[part] for part in (name or "").split(_SEPARATOR) if part in SCHEMES}


def is_mixed_precision(stated: object) -> bool:
    """Whether Model Optimizer's settings, in either of their layouts, declare mixed precision."""
    inner = stated.get("quantization", stated) if isinstance(stated, dict) else None
    return isinstance(inner, dict) and inner.get("quant_algo") == _MIXED


def read_quantization(stated: Json | None, exported: Json | None, by_layer: Json | None = None) -> QuantizationConfig:
    """Returns a checkpoint's quantization, or refuses one that is not supported.

    `stated` is `quantization_config` in config.json. `exported` and `by_layer` are the contents of Model Optimizer's
    hf_quant_config.json and quant_cfg.json.
    """
    try:
        found = _read_model_optimizer(exported, by_layer, in_own_file=True) if exported else QuantizationConfig()
        if stated and not found.schemes and not (exported and _is_from_model_optimizer(stated)):
            found = _read_quantization_config(stated, by_layer)
    except (LookupError, TypeError, AttributeError) as error:
        what = f"they have no {error}" if isinstance(error, KeyError) else "their layout is unknown"
        raise unsupported(f"cannot read the checkpoint's quantization settings: {what}") from error
    if unknown := sorted(found.schemes - SCHEMES.keys()):
        raise unsupported(f"serves only {', '.join(SCHEMES)}, and the checkpoint is quantized with {unknown[0]:.80}")
    newer = next((name for name in sorted(found.schemes) if SCHEMES[name].is_newer), found.newer_form)
    return QuantizationConfig(found.schemes, found.cache_bits, newer)


def _is_from_model_optimizer(settings: Json) -> bool:
    producer = (settings.get("producer") or {}).get("name")
    return str(settings.get("quant_method") or producer).lower().startswith(_MODEL_OPTIMIZER)


def _read_model_optimizer(saved: Json, by_layer: Json | None, *, in_own_file: bool) -> QuantizationConfig:
    """Reads Model Optimizer's settings, which older releases nest under `quantization` and newer ones do not."""
    settings = saved.get("quantization", saved)
    names = [settings["quant_algo"]]
    if names == [_MIXED]:
        if not (layers := (settings | (by_layer or {})).get("quantized_layers")):
            places = f"neither its settings nor a {LAYER_QUANTIZATION} beside them"
            raise corrupt(f"the checkpoint is in {_MIXED}, but {places} list the quantized_layers")
        names = [layer["quant_algo"] for layer in layers.values()]
    known = (str(name).upper() for name in names if name)
    cache = _CACHE_BITS.get(settings.get("kv_cache_quant_algo")) or _cache_bits(settings)
    newer = None if "quantization" in saved else f'a {QUANTIZATION} with no key "quantization"'
    form = newer if in_own_file else f"Model Optimizer's settings without their {QUANTIZATION}"
    return QuantizationConfig(frozenset(_ALIASES.get(name, name) for name in known), cache, form)


def _read_quantization_config(settings: Json, by_layer: Json | None) -> QuantizationConfig:
    if _is_from_model_optimizer(settings):
        return _read_model_optimizer(settings, by_layer, in_own_file=False)
    method = str(settings.get("quant_method", "an unnamed method"))
    if method == "compressed-tensors":
        groups = settings["config_groups"]
        names = frozenset(_compressed_tensors_schemes(groups.values()))
        is_newer = list(groups) != ["group_0"] or any("FP4" in name for name in names)
        form = f"compressed-tensors in {' and '.join(sorted(names))}, as {', '.join(groups):.80}"
        return QuantizationConfig(names, _cache_bits(settings), form if is_newer else None)
    return QuantizationConfig(
        frozenset([_scheme_of_method(method, settings)]), None, "nvfp4" if method == "nvfp4" else None
    )


def _scheme_of_method(method: str, settings: Json) -> str:
    """Returns the scheme for a `quant_method`, or for an unsupported variant a description to show in the error."""
    match method:
        case "fp8":
            has_blocks = settings.get("weight_block_size") == [128, 128]
            return "FP8_BLOCK_SCALES" if has_blocks else "fp8 without 128 x 128 blocks"
        case "mxfp4" | "mxfp8" | "nvfp4":
            return method.upper()
        case "awq" | "gptq" if settings.get("bits") != 4:
            return f"{method} at {settings.get('bits')} bits"
        case "gptq":
            return "gptq with desc_act" if settings.get("desc_act") else "GPTQ"
        case "awq":
            return "AWQ" if (layout := str(settings.get("version", "gemm")).lower()) == "gemm" else f"awq for {layout}"
    return method.lower()


def _compressed_tensors_schemes(groups: Iterable[Json]) -> Iterable[str]:
    for group in groups:
        weights, inputs = group["weights"], group.get("input_activations") or {}
        kind, strategy = f"{weights.get('type')}{weights['num_bits']}", weights["strategy"]
        yield _BY_STRATEGY.get((kind, strategy, inputs.get("strategy")), f"compressed-tensors as {kind} by {strategy}")


def _cache_bits(settings: Json) -> int | None:
    scheme = settings.get("kv_cache_scheme")
    return 8 if scheme == "FP8" or (isinstance(scheme, dict) and scheme.get("num_bits") == 8) else None
