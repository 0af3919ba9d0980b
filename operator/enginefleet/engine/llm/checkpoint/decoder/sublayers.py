"""Estimates the parameters and the cache of each kind of sublayer, such as attention, Mamba, an MLP or experts."""

import math
from dataclasses import dataclass

from enginefleet.api.spec.llm import CachedLayers
from enginefleet.engine.llm.checkpoint.decoder.layer_config import MAX_SIZE, LayerConfig

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_GATED_QUERIES = ("qwen3_next", "qwen3_5", "afmoe")
_WITHOUT_GATE = (
    *("apertus", "arcee", "biogpt", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj"),
    *("jais2", "mpt", "nanochat", "nemotron", "nemotron_h", "nemotron_h_puzzle", "opt", "persimmon", "phi"),
    "starcoder2",
)


@dataclass(frozen=True)
class Sublayer:
    """Holds a sublayer's number of parameters, and what it keeps for each sequence."""

    parameters: int
    cache: CachedLayers | None = None
    state: int = 0
    """The number of recurrent values that it keeps for a sequence of any length."""


def heads_of(settings: LayerConfig) -> int:
    return settings("num_attention_heads_per_layer", "num_attention_heads", "n_head", "n_heads")


def head_size_of(settings: LayerConfig) -> int:
    return settings("head_dim", "attention_head_dim") or settings.width // heads_of(settings)


def has_experts(settings: LayerConfig) -> bool:
    return bool(settings(*_EXPERTS))


def attention(settings: LayerConfig, window: int | None, *, shares_cache: bool = False) -> Sublayer:
    if settings("kv_lora_rank"):
        return _latent_attention(settings)
    width, heads, size = settings.width, heads_of(settings), head_size_of(settings)
    kv_heads = 1 if settings("multi_query") else settings("num_key_value_heads", "num_kv_heads") or heads
    if group := settings.nested("attention")("n_heads_in_group"):
        kv_heads = math.ceil(heads / group)
    values_are_keys = not window and settings("attention_k_eq_v")
    if window:
        kv_heads = settings("swa_num_key_value_heads") or kv_heads
    else:
        size = settings("global_head_dim") or size
        kv_heads = (values_are_keys and settings("num_global_key_value_heads")) or kv_heads
    value_size, is_gated = settings("v_head_dim") or size, settings.model_type.startswith(_GATED_QUERIES)
    parameters = _projection(width, settings("q_lora_rank"), heads * size * (1 + is_gated))
    parameters += _projection(heads * value_size, settings("o_lora_rank"), width * (settings("o_groups") or 1))
    if shares_cache:
        return Sublayer(parameters)
    parameters += width * kv_heads * (size + (0 if values_are_keys else value_size))
    return Sublayer(parameters, CachedLayers(kv_heads=kv_heads, head_size=(size + value_size) // 2, window=window))


def _latent_attention(settings: LayerConfig) -> Sublayer:
    """Sizes multi-head latent attention (MLA), which caches one vector in place of keys and values."""
    width, heads, rank, rotated = (
        settings.width,
        heads_of(settings),
        settings("kv_lora_rank"),
        settings("qk_rope_head_dim"),
    )
    key, value = (settings(name) or head_size_of(settings) for name in ("qk_nope_head_dim", "v_head_dim"))
    parameters = _projection(width, settings("q_lora_rank"), heads * (key + rotated))
    parameters += width * (rank + rotated) + rank * heads * (key + value) + heads * value * width
    return Sublayer(parameters, CachedLayers(kv_heads=1, head_size=(rank + rotated) // 2))


def mamba(settings: LayerConfig) -> Sublayer:
    width, state = settings.width, settings("ssm_state_size", "mamba_d_state", "state_size")
    heads = settings("mamba_num_heads", "mamba_n_heads", "n_mamba_heads")
    inner = (
        settings("mamba_d_ssm")
        or heads * settings("mamba_head_dim")
        or (settings("expand", "mamba_expand") or 2) * width
    )
    if rank := settings("mamba_dt_rank"):  # Mamba 1
        return Sublayer(inner * (3 * width + 2 * rank + 3 * state), state=inner * state)
    shared = 2 * (settings("n_groups", "mamba_n_groups", "mamba_ngroups") or 1) * state
    return Sublayer(width * (3 * inner + shared + heads), state=inner * state)


def linear_attention(settings: LayerConfig) -> Sublayer:
    """Sizes a gated delta rule, as in Qwen3-Next and Kimi Linear, or else MiniMax's lightning attention."""
    kimi = settings.nested("linear_attn_config")
    heads = settings("linear_num_value_heads", "linear_num_heads") or kimi("num_heads") or heads_of(settings)
    value = settings("linear_value_head_dim", "linear_head_dim") or kimi("head_dim") or head_size_of(settings)
    key_heads, key = settings("linear_num_key_heads") or heads, settings("linear_key_head_dim") or value
    return Sublayer(settings.width * (2 * key_heads * key + 3 * heads * value), state=heads * key * value)


def convolution(settings: LayerConfig) -> Sublayer:
    return Sublayer(4 * settings.width**2, state=settings.width * (settings("conv_L_cache") or 1))


def linear(settings: LayerConfig) -> Sublayer:
    return Sublayer(settings.width**2)


def mlp(settings: LayerConfig, times_as_wide: int = 1) -> Sublayer:
    names = ("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    inner = settings(*names) or 4 * settings.width
    if isinstance(factor := settings.nested("ffn").get("ffn_mult"), int | float) and 0 < factor < MAX_SIZE:
        inner = 256 * math.ceil(int(2 * factor * settings.width / 3) / 256)
    elif settings("block_auto_adjust_ff_dim"):
        inner = 2 * inner // 3
    return Sublayer(_mlp_matrices(settings) * settings.width * inner * times_as_wide)


def experts(settings: LayerConfig) -> Sublayer:
    """Sizes a mixture of experts, with all routed experts, the shared experts and the router."""
    width, count, latent = settings.width, settings(*_EXPERTS), settings("moe_latent_size", "routed_expert_hidden_size")
    inner = settings("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    routed = count * (_mlp_matrices(settings) * (latent or width) * inner + width) + 2 * latent * width
    shared = settings("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
    own_width = settings("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size")
    own_width = own_width or settings("shared_intermediate_size", "share_expert_dim")
    shared_width = own_width or inner * (shared or settings.model_type.startswith("llama4"))
    return Sublayer(routed + _mlp_matrices(settings) * width * shared_width)


def _mlp_matrices(settings: LayerConfig) -> int:
    return 2 if settings.model_type in _WITHOUT_GATE else 3


def _projection(inputs: int, rank: int, outputs: int) -> int:
    """Returns the parameters of a projection, which is factored into two matrices if `rank` is set."""
    return rank * (inputs + outputs) if rank else inputs * outputs
