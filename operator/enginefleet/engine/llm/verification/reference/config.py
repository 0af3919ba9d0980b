"""Reads the settings that the reference needs from config.json, as either transformers 4 or 5 saves it."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from enginefleet.engine.llm.checkpoint.files import Json
from enginefleet.engine.llm.verification.reference import NoReferenceError

GPT2, GEMMA = "gpt2", "gemma3_text"
_FULL, _SLIDING = "full_attention", "sliding_attention"
# The model types that the reference implements, with the defaults in which each differs from `ReferenceConfig`.
_DEFAULTS: dict[str, Json] = {
    "llama": {},
    "mistral": {"sliding_window": 4096},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "norm_topk_prob": True},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"num_experts_per_tok": 8},
    "phi3": {"rms_norm_eps": 1e-5},
    GEMMA: {"rope_theta": 1e6, "head_dim": 256, "sliding_window": 4096, "query_pre_attn_scalar": 256}
    | {"tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"},
    GPT2: {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True, "activation_function": "gelu_new"},
}
_NOT_COMPUTED = (
    *("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
    *("scale_attn_by_inverse_layer_idx", "add_cross_attention"),
)
_ACTIVATIONS = ("silu", "gelu_new", "gelu_pytorch_tanh")


def _aliased(*names: str, **field: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **field)


class ReferenceConfig(BaseModel):
    model_type: str
    hidden_size: int = _aliased("hidden_size", "n_embd")
    layers: int = _aliased("num_hidden_layers", "n_layer")
    heads: int = _aliased("num_attention_heads", "n_head")
    context: int = _aliased("max_position_embeddings", "n_positions")
    vocab_size: int
    head_dim: int | None = None
    intermediate_size: int | None = _aliased("intermediate_size", "n_inner", default=None)
    activation: str = _aliased("hidden_activation", "activation_function", "hidden_act", default="silu")
    epsilon: float = _aliased("rms_norm_eps", "layer_norm_epsilon", default=1e-6)
    tie_word_embeddings: bool = False
    query_pre_attn_scalar: float | None = None
    experts: int = _aliased("num_experts", "num_local_experts", default=0)
    num_experts_per_tok: int = 2
    norm_topk_prob: bool = False
    layer_types: list[str] | None = None
    sliding_window: int | None = None
    sliding_window_pattern: int = _aliased("sliding_window_pattern", "_sliding_window_pattern", default=6)
    use_sliding_window: bool = False
    max_window_layers: int = 28
    rope_parameters: Json | None = None
    rope_scaling: Json | None = None
    rope_theta: float = 10000.0
    rope_local_base_freq: float = 10000.0
    partial_rotary_factor: float | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    def window(self, layer: int) -> int | None:
        """Returns the layer's sliding window in tokens, or None if it attends to all."""
        if self.model_type == "llama" or (self.model_type.startswith("qwen") and not self.use_sliding_window):
            return None
        if self.layer_types:
            slides = self.layer_types[layer] == _SLIDING
        elif self.model_type == GEMMA:
            slides = (layer + 1) % self.sliding_window_pattern != 0
        else:
            slides = self.model_type not in ("qwen2", "qwen3") or layer >= self.max_window_layers
        return self.sliding_window if slides else None

    def rope(self, layer: int) -> Json:
        """Returns the layer's RoPE settings, in the form that transformers 5 uses."""
        is_local = self.model_type == GEMMA and self.window(layer) is not None
        base = {"rope_theta": self.rope_local_base_freq if is_local else self.rope_theta}
        base["partial_rotary_factor"] = self.partial_rotary_factor or 1
        if stated := self.rope_parameters:
            stated = stated.get(_SLIDING if is_local else _FULL, stated)
        elif not is_local:
            stated = self.rope_scaling
        return base | {key: value for key, value in (stated or {}).items() if value is not None}


def read_config(config: Json) -> ReferenceConfig:
    """Parses config.json, or raises `NoReferenceError` for a model type or a setting that is not implemented."""
    if (model_type := config["model_type"]) not in _DEFAULTS:
        raise NoReferenceError(f"the reference computes {', '.join(_DEFAULTS)}, but not {model_type}")
    try:
        settings = ReferenceConfig.model_validate(_DEFAULTS[model_type] | config)
    except ValidationError as error:
        raise NoReferenceError(f"the reference cannot read the setting {error.errors()[0]['loc'][0]}") from error
    unknown = [name for name in _NOT_COMPUTED if config.get(name)]
    unknown += [f"the activation {settings.activation}"] * (settings.activation not in _ACTIVATIONS)
    unknown += ["unscaled attention"] * (config.get("scale_attn_weights") is False)
    if unknown:
        raise NoReferenceError(f"the reference does not compute {unknown[0]}")
    return settings
