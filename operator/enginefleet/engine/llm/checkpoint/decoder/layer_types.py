"""Which blocks each layer of a language model has. Families say so in many ways. Pure."""

from enginefleet.engine.llm.checkpoint.decoder import sublayers
from enginefleet.engine.llm.checkpoint.decoder.layer_config import LayerConfig
from enginefleet.engine.llm.checkpoint.decoder.sublayers import Sublayer
from enginefleet.engine.llm.checkpoint.errors import unsupported
from enginefleet.engine.llm.checkpoint.files import Json

# Nemotron-H's layers are one block each: by its name in layers_block_type, its letter in hybrid_override_pattern.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_FULL, _SLIDING, _LINEAR, _MAMBA = "full_attention", "sliding_attention", "linear_attention", "mamba"
_ALWAYS_SLIDING = ("mistral", "mixtral", "phi3", "starcoder2", "deepseek_v4")
_DEFAULT_SLIDING_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}


def hybrid_pattern(config: Json) -> str | None:
    """A letter for each layer, of a model whose layers are one block each."""
    listed, pattern = config.get("layers_block_type"), config.get("hybrid_override_pattern")
    if isinstance(listed, list) and listed and (pattern or str(config.get("model_type")).startswith("nemotron_h")):
        if unknown := [name for name in map(str, listed) if name not in _LETTERS]:
            raise unsupported(f"does not know the layer {unknown[0][:40]!r} in layers_block_type")
        return "".join(_LETTERS[name] for name in listed)
    return pattern if isinstance(pattern, str) and pattern else None


def hybrid_sublayer(sizes: LayerConfig, letter: str) -> Sublayer:
    match letter:
        case "M":
            return sublayers.mamba(sizes)
        case "*":
            return sublayers.attention(sizes, None)
        case "E" if sublayers.has_experts(sizes):
            return sublayers.experts(sizes)
        case "E" | "-":
            return sublayers.mlp(sizes)
    raise unsupported(f"does not know the layer {letter!r} in hybrid_override_pattern")


def sublayers_of(sizes: LayerConfig, layers: int) -> list[Sublayer]:
    shares_cache = sizes.layer >= layers - sizes("num_kv_shared_layers")
    return [*_token_mixer(sizes, shares_cache=shares_cache), *_feed_forward(sizes, shares_cache=shares_cache)]


def _token_mixer(sizes: LayerConfig, *, shares_cache: bool) -> list[Sublayer]:
    if (replaced := _replacement(sizes, "attention")) is not None:
        return replaced
    kind = _layer_type(sizes)
    if kind == "hybrid" or sizes.model_type == "falcon_h1":
        return [sublayers.mamba(sizes), sublayers.attention(sizes, None)]
    if kind == _MAMBA or (kind == _LINEAR and sizes("mamba_d_state")):
        return [sublayers.mamba(sizes)]
    if kind in (_LINEAR, "recurrent"):
        return [sublayers.linear_attention(sizes)]
    if kind == "conv":
        return [sublayers.convolution(sizes)]
    slides = "sliding" in kind and sizes.get("use_sliding_window") is not False
    window = sizes("sliding_window") if slides else sizes.within("attention")("window_length")
    return [sublayers.attention(sizes, window or None, shares_cache=shares_cache)]


def _layer_type(sizes: LayerConfig) -> str:
    if named := sizes.of_layer("layer_types") or sizes.of_layer("layers_block_type"):
        return str(named)
    has_own_layers, otherwise = _implied_layer_type(sizes)
    return _FULL if has_own_layers else otherwise


def _implied_layer_type(sizes: LayerConfig) -> tuple[object, str]:
    """And what the other layers are, in a configuration that names no types."""
    layer = sizes.layer
    if period := sizes("attn_layer_period"):
        return layer % period == sizes("attn_layer_offset"), _MAMBA
    if sizes.model_type == "bamba":
        return sizes.lists("attn_layer_indices"), _MAMBA
    if period := sizes("full_attention_interval"):
        return (layer + 1) % period == 0, _LINEAR
    if (is_listed := sizes.within("linear_attn_config").lists("full_attn_layers", first=1)) is not None:
        return is_listed, _LINEAR
    if sizes.get("attn_type_list"):
        return sizes("attn_type_list"), _LINEAR
    if (is_listed := sizes.lists("full_attn_idxs")) is not None:
        return is_listed, "conv"
    if sizes.get("hybrid_layer_pattern"):
        return not sizes("hybrid_layer_pattern"), _SLIDING
    if period := sizes("sliding_window_pattern") or _DEFAULT_SLIDING_PERIODS.get(sizes.model_type, 0):
        return (layer + 1) % period == 0, _SLIDING
    if sizes("use_sliding_window"):
        return layer < sizes("max_window_layers"), _SLIDING
    return sizes.model_type not in _ALWAYS_SLIDING, _SLIDING


def _feed_forward(sizes: LayerConfig, *, shares_cache: bool) -> list[Sublayer]:
    if (replaced := _replacement(sizes, "ffn")) is not None:
        return replaced
    if sizes.model_type.startswith("zamba"):  # a few layers share one MLP, and the rest have none
        return []
    dense = sublayers.mlp(sizes, 2 if shares_cache and sizes("use_double_wide_mlp") else 1)
    if not (sublayers.has_experts(sizes) and _is_moe_layer(sizes)):
        return [dense]
    return [sublayers.experts(sizes), *[dense] * sizes("enable_moe_block")]  # Gemma 4 runs both


def _is_moe_layer(sizes: LayerConfig) -> bool:
    layer = sizes.layer
    if named := sizes.of_layer("mlp_layer_types"):
        return bool(named != "dense")
    if (is_listed := sizes.lists("moe_layers")) is not None:
        return is_listed
    if isinstance(sizes.get("moe_layer_freq"), list):
        return bool(sizes("moe_layer_freq"))
    if period := sizes("expert_layer_period"):
        return layer % period == sizes("expert_layer_offset")
    if layer < sizes("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"):
        return False
    step = sizes("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    return not sizes.lists("mlp_only_layers") and (layer + 1) % step == 0


def _replacement(sizes: LayerConfig, name: str) -> list[Sublayer] | None:
    """In a model from neural architecture search, block_configs may drop a block, or make it one matrix."""
    block = sizes.within(name)
    return [] if block("no_op") else [sublayers.linear(sizes)] if block("replace_with_linear") else None
