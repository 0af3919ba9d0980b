"""The sizes of a language model's layers, as its configuration names them, and the weights that they come to."""

from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field

Size = Annotated[int, Field(gt=0, le=1 << 24)]
_Count = Annotated[int, Field(ge=0, le=1 << 24)]


class Decoder(BaseModel):
    hidden_size: Size = Field(validation_alias=AliasChoices("hidden_size", "n_embd"))
    layers: Size = Field(validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    heads: Size = Field(validation_alias=AliasChoices("num_attention_heads", "n_head"))
    context: Size = Field(validation_alias=AliasChoices("max_position_embeddings", "n_positions"))
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    vocab_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size | None = None
    tie_word_embeddings: bool = False
    sliding_window: _Count | None = None
    experts: _Count | None = Field(
        None, validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    moe_intermediate_size: Size | None = None
    n_shared_experts: _Count | None = None
    shared_expert_intermediate_size: _Count | None = None
    first_k_dense_replace: _Count = 0
    kv_lora_rank: Size | None = None
    qk_rope_head_dim: _Count = 0

    @property
    def cached_shape(self) -> tuple[int, int]:
        """Key and value heads, and their width. Latent attention caches one vector in place of both."""
        if self.kv_lora_rank:
            return 1, (self.kv_lora_rank + self.qk_rope_head_dim) // 2
        return self.num_key_value_heads or self.heads, self._head_size

    @property
    def linear_parameters(self) -> int:
        """With every expert. Without an intermediate_size the shape is GPT-2's, which has no gate."""
        attention = 2 * (self.heads + self.cached_shape[0]) * self._head_size
        dense = 3 * self.intermediate_size if self.intermediate_size else 8 * self.hidden_size
        expert = 3 * self.moe_intermediate_size if self.moe_intermediate_size else dense
        experts = (self.experts or 0) + (self.n_shared_experts or 0)
        sparse = experts * expert + 3 * (self.shared_expert_intermediate_size or 0)
        dense_layers = min(self.first_k_dense_replace, self.layers) if self.experts else self.layers
        return self.hidden_size * (
            self.layers * attention + dense_layers * dense + (self.layers - dense_layers) * sparse
        )

    @property
    def embedding_parameters(self) -> int:
        return self.hidden_size * self.vocab_size * (1 if self.tie_word_embeddings or not self.intermediate_size else 2)

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads
