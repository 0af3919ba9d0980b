"""Converts rotary position embedding (RoPE) settings for transformers 4, and refuses any that could be lost."""

from enginefleet.engine.llm.checkpoint.errors import corrupt, unsupported
from enginefleet.engine.llm.checkpoint.files import Json

KNOWN_TYPES = ("linear", "dynamic", "longrope", "llama3", "yarn", "mrope")
ENGINE_TYPES = ("linear", "dynamic", "llama3", "yarn")
"""The RoPE types that a compiled engine applies."""
READ_KEYS = (
    *("type", "rope_type", "factor", "alpha", "low_freq_factor", "high_freq_factor"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor", "mrope_section", "mrope_interleaved"),
)
"""The keys of `rope_scaling` that TensorRT-LLM reads."""
_NEUTRAL_VALUES = {"truncate": True, "finetuned": True}
_HARD_CODED_KEYS = {"gpt_oss": "truncate"}  # the runtime's code for this model type already applies it
_DEFAULT, _FULL, _SLIDING = "default", "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"


def to_v4_rope(config: Json) -> Json:
    """Returns the configuration with its RoPE settings under the keys that transformers 4 reads.

    transformers 5 saves them all in `rope_parameters`. Version 4 ignores that key, and silently uses a default base.
    """
    if not (parameters := config.get("rope_parameters")):
        return config
    if not isinstance(parameters, dict):
        raise corrupt("rope_parameters is not a JSON object")
    converted = {key: value for key, value in config.items() if key != "rope_parameters"}
    if has_rope_by_layer_type(config):
        converted["rope_local_base_freq"] = _local_base(str(config.get("model_type")), parameters)
        parameters = parameters[_FULL]
    scaling = dict(parameters)
    converted |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    converted["rope_scaling"] = _to_v4_scaling(converted, scaling)
    if rope_type(scaling) == "longrope" and _ORIGINAL in scaling:
        converted[_ORIGINAL] = scaling[_ORIGINAL]
    return converted


def has_rope_by_layer_type(config: Json) -> bool:
    parameters = config.get("rope_parameters")
    return isinstance(parameters, dict) and any(isinstance(value, dict) for value in parameters.values())


def rope_type(scaling: Json) -> str:
    return str(scaling.get("type") or scaling.get("rope_type") or _DEFAULT)


def check_rope(config: Json) -> None:
    """Refuses a RoPE type or key that the runtime might ignore. `config` must be in transformers 4's form."""
    if not isinstance(scaling := config.get("rope_scaling") or {}, dict):
        raise corrupt("rope_scaling is not a JSON object")
    if (kind := rope_type(scaling)) not in (_DEFAULT, *KNOWN_TYPES):
        raise unsupported(f"does not serve the rope type {kind!r}, only {', '.join(KNOWN_TYPES)}")
    harmless = (*READ_KEYS, _HARD_CODED_KEYS.get(str(config.get("model_type"))))
    for key, value in scaling.items():
        if key not in harmless and value not in (None, _NEUTRAL_VALUES.get(key)):
            raise _unsupported_setting(f"the rope setting {key}: {value!r}")


def _local_base(model_type: str, by_layer_type: Json) -> object:
    """Returns the RoPE base of Gemma 3's sliding layers, the only per-layer setting that transformers 4 has."""
    local, full = by_layer_type.get(_SLIDING), by_layer_type.get(_FULL)
    is_gemma = model_type.startswith("gemma3") and by_layer_type.keys() == {_FULL, _SLIDING}
    if not (is_gemma and isinstance(local, dict) and rope_type(local) == _DEFAULT and isinstance(full, dict)):
        kinds = ", ".join(by_layer_type)
        raise _unsupported_setting(
            f"rope_parameters that differ by the type of layer ({kinds}) in a {model_type} model"
        )
    return local.get("rope_theta", 10000.0)


def _to_v4_scaling(config: Json, scaling: Json) -> Json | None:
    kind = rope_type(scaling)
    rest = {key: value for key, value in scaling.items() if key not in ("type", "rope_type")}
    if kind == _DEFAULT:
        return {"type": "mrope", **rest} if "mrope_section" in rest else None
    if kind != "longrope":
        return {"type": kind, "rope_type": kind, **rest}
    # Version 4 takes no other key here, and derives the factor from the two lengths.
    original, longest = rest.pop(_ORIGINAL, config.get(_ORIGINAL)), config.get("max_position_embeddings")
    if (factor := rest.pop("factor", None)) and not (
        isinstance(original, int) and isinstance(factor, int | float) and factor * original == longest
    ):
        raise _unsupported_setting(f"the longrope factor {factor!r}")
    return {"type": kind, **rest}


def _unsupported_setting(setting: str) -> Exception:
    return unsupported(f"does not serve {setting}: the runtime might ignore it, and would then give wrong answers")
