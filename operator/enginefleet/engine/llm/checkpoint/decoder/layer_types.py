"""Works out which sublayers each layer of a decoder has, from the many ways in which configurations say so."""

from enginefleet.engine.llm.checkpoint.decoder import sublayers
from enginefleet.engine.llm.checkpoint.decoder.layer_config import LayerConfig
from enginefleet.engine.llm.checkpoint.decoder.sublayers import Sublayer
from enginefleet.engine.llm.checkpoint.errors import unsupported
from enginefleet.engine.llm.checkpoint.files import Json

# Each Nemotron-H layer is one sublayer. This maps names in layers_block_type to letters in hybrid_override_pattern.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_FULL, _SLIDING, _LINEAR, _MAMBA = "full_attention", "sliding_attention", "linear_attention", "mamba"
_ALWAYS_SLIDING = ("mistral", "mixtral", "phi3", "starcoder2", "deepseek_v4")
_DEFAULT_SLIDING_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}


def hybrid_pattern(config: Json) -> str | None:
    """Returns Nemotron-H's pattern of one letter for each layer, or None for another kind of model."""
    listed, pattern = config.get("layers_block_type"), config.get("hybrid_override_pattern")
    if isinstance(listed, list) and listed and (pattern or str(config.get("model_type")).startswith("nemotron_h")):
        if unknown := [name for name in map(str, listed) if name not in _LETTERS]:
            raise unsupported(f"does not know the layer {unknown[0][:40]!r} in layers_block_type")
        return "".join(_LETTERS[name] for name in listed)
    return pattern if isinstance(pattern, str) and pattern else None


def hybrid_sublayer(settings: LayerConfig, letter: str) -> Sublayer:
    """Returns the only sublayer of a Nemotron-H layer, given its letter in the pattern."""
    match letter:
        case "M":
            return sublayers.mamba(settings)
        case "*":
            return sublayers.attention(settings, None)
        case "E" if sublayers.has_experts(settings):
            return sublayers.experts(settings)
        case "E" | "-":
            return sublayers.mlp(settings)
    raise unsupported(f"does not know the layer {letter!r} in hybrid_override_pattern")


def sublayers_of(settings: LayerConfig, layers: int) -> list[Sublayer]:
    """Returns the sublayers of one layer, in a decoder with this number of layers."""
    shares_cache = settings.layer >= layers - settings("num_kv_shared_layers")
    return [*_token_mixer(settings, shares_cache=shares_cache), *_feed_forward(settings, shares_cache=shares_cache)]


def _token_mixer(settings: LayerConfig, *, shares_cache: bool) -> list[Sublayer]:
    """Returns the layer's attention, or whatever takes its place."""
    if (replaced := _replacement(settings, "attention")) is not None:
        return replaced
    kind = _layer_type(settings)
    if kind == "hybrid" or settings.model_type == "falcon_h1":
        return [sublayers.mamba(settings), sublayers.attention(settings, None)]
    if kind == _MAMBA or (kind == _LINEAR and settings("mamba_d_state")):
        return [sublayers.mamba(settings)]
    if kind in (_LINEAR, "recurrent"):
        return [sublayers.linear_attention(settings)]
    if kind == "conv":
        return [sublayers.convolution(settings)]
    slides = "sliding" in kind and settings.get("use_sliding_window") is not False
    window = settings("sliding_window") if slides else settings.nested("attention")("window_length")
    return [sublayers.attention(settings, window or None, shares_cache=shares_cache)]


def _layer_type(settings: LayerConfig) -> str:
    if named := settings.of_layer("layer_types") or settings.of_layer("layers_block_type"):
        return str(named)
    is_full, otherwise = _implied_layer_type(settings)
    return _FULL if is_full else otherwise


def _implied_layer_type(settings: LayerConfig) -> tuple[object, str]:
    """Returns whether the layer has full attention, and otherwise its type, where no `layer_types` say so."""
    layer = settings.layer
    if period := settings("attn_layer_period"):
        return layer % period == settings("attn_layer_offset"), _MAMBA
    if settings.model_type == "bamba":
        return settings.is_listed_in("attn_layer_indices"), _MAMBA
    if period := settings("full_attention_interval"):
        return (layer + 1) % period == 0, _LINEAR
    if (is_listed := settings.nested("linear_attn_config").is_listed_in("full_attn_layers", first=1)) is not None:
        return is_listed, _LINEAR
    if settings.get("attn_type_list"):
        return settings("attn_type_list"), _LINEAR
    if (is_listed := settings.is_listed_in("full_attn_idxs")) is not None:
        return is_listed, "conv"
    if settings.get("hybrid_layer_pattern"):
        return not settings("hybrid_layer_pattern"), _SLIDING
    if period := settings("sliding_window_pattern") or _DEFAULT_SLIDING_PERIODS.get(settings.model_type, 0):
        return (layer + 1) % period == 0, _SLIDING
    if settings("use_sliding_window"):
        return layer < settings("max_window_layers"), _SLIDING
    return settings.model_type not in _ALWAYS_SLIDING, _SLIDING


def _feed_forward(settings: LayerConfig, *, shares_cache: bool) -> list[Sublayer]:
    if (replaced := _replacement(settings, "ffn")) is not None:
        return replaced
    if settings.model_type.startswith("zamba"):  # a few layers share one MLP, and the rest have none
        return []
    dense = sublayers.mlp(settings, 2 if shares_cache and settings("use_double_wide_mlp") else 1)
    if not (sublayers.has_experts(settings) and _is_moe_layer(settings)):
        return [dense]
    return [sublayers.experts(settings), *[dense] * settings("enable_moe_block")]  # Gemma 4 runs both


def _is_moe_layer(settings: LayerConfig) -> bool:
    layer = settings.layer
    if named := settings.of_layer("mlp_layer_types"):
        return bool(named != "dense")
    if (is_listed := settings.is_listed_in("moe_layers")) is not None:
        return is_listed
    if isinstance(settings.get("moe_layer_freq"), list):
        return bool(settings("moe_layer_freq"))
    if period := settings("expert_layer_period"):
        return layer % period == settings("expert_layer_offset")
    if layer < settings("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"):
        return False
    step = settings("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    return not settings.is_listed_in("mlp_only_layers") and (layer + 1) % step == 0


def _replacement(settings: LayerConfig, name: str) -> list[Sublayer] | None:
    """Returns what `block_configs` puts in a sublayer's place, or None if it keeps the sublayer.

    A model from neural architecture search may drop a sublayer, or replace it with one matrix.
    """
    sublayer = settings.nested(name)
    return [] if sublayer("no_op") else [sublayers.linear(settings)] if sublayer("replace_with_linear") else None
