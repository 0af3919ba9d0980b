"""The blocks that a layer is made of: the weights of each, and what it keeps of a sequence. Pure."""

import math
from dataclasses import dataclass

from enginefleet.api.spec.llm import CachedLayers
from enginefleet.engine.llm.checkpoint.decoder.layer_config import LARGEST_SIZE, LayerConfig

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_GATED_QUERIES = ("qwen3_next", "qwen3_5", "afmoe")
_WITHOUT_GATE = (
    *("apertus", "arcee", "biogpt", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj"),
    *("jais2", "mpt", "nanochat", "nemotron", "nemotron_h", "nemotron_h_puzzle", "opt", "persimmon", "phi"),
    "starcoder2",
)


@dataclass(frozen=True)
class Sublayer:
    parameters: int
    cache: CachedLayers | None = None
    state: int = 0
    """The values that it keeps for each sequence, however long."""


def heads_of(sizes: LayerConfig) -> int:
    return sizes("num_attention_heads_per_layer", "num_attention_heads", "n_head", "n_heads")


def head_size_of(sizes: LayerConfig) -> int:
    return sizes("head_dim", "attention_head_dim") or sizes.width // heads_of(sizes)


def has_experts(sizes: LayerConfig) -> bool:
    return bool(sizes(*_EXPERTS))


def attention(sizes: LayerConfig, window: int | None, *, shares_cache: bool = False) -> Sublayer:
    if sizes("kv_lora_rank"):
        return _latent_attention(sizes)
    width, heads, size = sizes.width, heads_of(sizes), head_size_of(sizes)
    kv_heads = 1 if sizes("multi_query") else sizes("num_key_value_heads", "num_kv_heads") or heads
    if group := sizes.within("attention")("n_heads_in_group"):
        kv_heads = math.ceil(heads / group)
    values_are_keys = not window and sizes("attention_k_eq_v")
    if window:
        kv_heads = sizes("swa_num_key_value_heads") or kv_heads
    else:
        size = sizes("global_head_dim") or size
        kv_heads = (values_are_keys and sizes("num_global_key_value_heads")) or kv_heads
    value_size, is_gated = sizes("v_head_dim") or size, sizes.model_type.startswith(_GATED_QUERIES)
    parameters = _projection(width, sizes("q_lora_rank"), heads * size * (1 + is_gated))
    parameters += _projection(heads * value_size, sizes("o_lora_rank"), width * (sizes("o_groups") or 1))
    if shares_cache:
        return Sublayer(parameters)
    parameters += width * kv_heads * (size + (0 if values_are_keys else value_size))
    return Sublayer(parameters, CachedLayers(kv_heads=kv_heads, head_size=(size + value_size) // 2, window=window))


def _latent_attention(sizes: LayerConfig) -> Sublayer:
    """It caches one vector in place of keys and values."""
    width, heads, rank, rotated = sizes.width, heads_of(sizes), sizes("kv_lora_rank"), sizes("qk_rope_head_dim")
    key, value = (sizes(name) or head_size_of(sizes) for name in ("qk_nope_head_dim", "v_head_dim"))
    parameters = _projection(width, sizes("q_lora_rank"), heads * (key + rotated))
    parameters += width * (rank + rotated) + rank * heads * (key + value) + heads * value * width
    return Sublayer(parameters, CachedLayers(kv_heads=1, head_size=(rank + rotated) // 2))


def mamba(sizes: LayerConfig) -> Sublayer:
    width, state = sizes.width, sizes("ssm_state_size", "mamba_d_state", "state_size")
    heads = sizes("mamba_num_heads", "mamba_n_heads", "n_mamba_heads")
    inner = sizes("mamba_d_ssm") or heads * sizes("mamba_head_dim") or (sizes("expand", "mamba_expand") or 2) * width
    if rank := sizes("mamba_dt_rank"):  # the first Mamba
        return Sublayer(inner * (3 * width + 2 * rank + 3 * state), state=inner * state)
    shared = 2 * (sizes("n_groups", "mamba_n_groups", "mamba_ngroups") or 1) * state
    return Sublayer(width * (3 * inner + shared + heads), state=inner * state)


def linear_attention(sizes: LayerConfig) -> Sublayer:
    """A gated delta rule, as in Qwen3-Next and Kimi Linear, or else MiniMax's lightning attention."""
    kimi = sizes.within("linear_attn_config")
    heads = sizes("linear_num_value_heads", "linear_num_heads") or kimi("num_heads") or heads_of(sizes)
    value = sizes("linear_value_head_dim", "linear_head_dim") or kimi("head_dim") or head_size_of(sizes)
    key_heads, key = sizes("linear_num_key_heads") or heads, sizes("linear_key_head_dim") or value
    return Sublayer(sizes.width * (2 * key_heads * key + 3 * heads * value), state=heads * key * value)


def convolution(sizes: LayerConfig) -> Sublayer:
    return Sublayer(4 * sizes.width**2, state=sizes.width * (sizes("conv_L_cache") or 1))


def linear(sizes: LayerConfig) -> Sublayer:
    return Sublayer(sizes.width**2)


def mlp(sizes: LayerConfig, times_as_wide: int = 1) -> Sublayer:
    names = ("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    inner = sizes(*names) or 4 * sizes.width
    if isinstance(factor := sizes.within("ffn").get("ffn_mult"), int | float) and 0 < factor < LARGEST_SIZE:
        inner = 256 * math.ceil(int(2 * factor * sizes.width / 3) / 256)
    elif sizes("block_auto_adjust_ff_dim"):
        inner = 2 * inner // 3
    return Sublayer(_mlp_matrices(sizes) * sizes.width * inner * times_as_wide)


def experts(sizes: LayerConfig) -> Sublayer:
    """All of them, with the shared ones and the router."""
    width, count, latent = sizes.width, sizes(*_EXPERTS), sizes("moe_latent_size", "routed_expert_hidden_size")
    inner = sizes("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    routed = count * (_mlp_matrices(sizes) * (latent or width) * inner + width) + 2 * latent * width
    shared = sizes("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
    own_width = sizes("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size")
    own_width = own_width or sizes("shared_intermediate_size", "share_expert_dim")
    shared_width = own_width or inner * (shared or sizes.model_type.startswith("llama4"))
    return Sublayer(routed + _mlp_matrices(sizes) * width * shared_width)


def _mlp_matrices(sizes: LayerConfig) -> int:
    return 2 if sizes.model_type in _WITHOUT_GATE else 3


def _projection(inputs: int, rank: int, outputs: int) -> int:
    return rank * (inputs + outputs) if rank else inputs * outputs
