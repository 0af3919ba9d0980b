"""Provides configurations whose layers differ from each other, with the sizes of published models."""

_NEMOTRON_H = {"architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "dtype": "bfloat16"}
_MAMBA = {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
_NAMES = {"M": "mamba", "E": "moe", "*": "attention"}
PATTERN = "MEMEMEMEME*" * 8

# Nemotron 3 Super: 120B, with experts in a latent space.
SUPER = _NEMOTRON_H | _MAMBA | {"hybrid_override_pattern": PATTERN, "num_hidden_layers": 88}
SUPER |= {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128}
SUPER |= {"n_routed_experts": 512, "moe_intermediate_size": 2688, "intermediate_size": 2688, "moe_latent_size": 1024}
SUPER |= {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": 5376}
SUPER |= {"vocab_size": 131072, "max_position_embeddings": 262144}
SUPER_AS_A_LIST = {
    key: value for key, value in SUPER.items() if key not in ("hybrid_override_pattern", "num_hidden_layers")
} | {"layers_block_type": [_NAMES[letter] for letter in PATTERN]}

# Qwen3-Next: 80B. It names no layer types.
QWEN_NEXT = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "torch_dtype": "bfloat16"}
QWEN_NEXT |= {"num_hidden_layers": 48, "full_attention_interval": 4, "hidden_size": 2048, "vocab_size": 151936}
QWEN_NEXT |= {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 262144}
QWEN_NEXT |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
QWEN_NEXT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN_NEXT |= {"num_experts": 512, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

# Gemma 4: 31B, of which the text model is 30.7B.
_GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 12345.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 2e6, "partial_rotary_factor": 0.25},
}
_GEMMA = {"model_type": "gemma4_text", "num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504}
_GEMMA |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10, "sliding_window": 1024}
_GEMMA |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256, "attention_k_eq_v": True}
_GEMMA |= {"num_global_key_value_heads": 4, "global_head_dim": 512, "rope_parameters": _GEMMA_ROPE}
_GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size": 262144, "max_position_embeddings": 262144}
GEMMA_4 = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "text_config": _GEMMA}
GEMMA_4 |= {"dtype": "bfloat16"}


def searched(*blocks: tuple[dict, dict]) -> dict:
    """Returns a Llama from neural architecture search, given each layer's attention and MLP settings."""
    config = {"architectures": ["DeciLMForCausalLM"], "model_type": "nemotron-nas", "intermediate_size": None}
    config |= {"hidden_size": 512, "num_attention_heads": 8, "vocab_size": 1000, "max_position_embeddings": 4096}
    return config | {"block_configs": [{"attention": attention, "ffn": ffn} for attention, ffn in blocks]}


def mixed(*schemes: str) -> dict:
    layers = {f"model.layers.{index}.mlp.down_proj": {"quant_algo": name} for index, name in enumerate(schemes)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
