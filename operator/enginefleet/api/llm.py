"""A language model's build limits, and what its checkpoint says of itself."""

from typing import Literal

from pydantic import Field

from enginefleet.api.schema import Rule, Schema

Dtype = Literal["float16", "bfloat16", "float32"]
_MOST_TOKENS = 1 << 24


class LlmOptions(Schema):
    max_batch_size: int | None = Field(None, ge=1, le=65536)
    """Requests that generate at once."""
    max_input_len: int | None = Field(None, ge=1, le=_MOST_TOKENS)
    """The longest prompt in tokens, visual tokens included."""
    max_seq_len: int | None = Field(None, ge=2, le=_MOST_TOKENS)
    """The longest prompt and answer together. By default, from the checkpoint's context length."""
    max_num_tokens: int | None = Field(None, ge=1, le=_MOST_TOKENS)
    """Tokens that one step may process, over the whole batch."""
    max_images_per_request: int | None = Field(None, ge=1, le=64)
    """For a vision-language model. 1 by default."""
    dtype: Dtype | None = None
    """By default, the checkpoint's."""
    tensor_parallelism: int = Field(1, ge=1, le=16)
    """GPUs of one class, on one node, that share the model in each pod."""

    rules = (
        Rule(
            "must be below maxSeqLen, which counts the prompt and the answer together",
            "!has(self.maxInputLen) || !has(self.maxSeqLen) || self.maxInputLen < self.maxSeqLen",
            lambda llm: None in (llm.max_input_len, llm.max_seq_len) or llm.max_input_len < llm.max_seq_len,
            field="maxInputLen",
        ),
    )


class Checkpoint(Schema):
    """What a Hugging Face checkpoint's configuration says, as far as limits and memory depend on it."""

    model_type: str
    dtype: Dtype
    context_length: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    parameters: int
    visual_tokens: int = 0
    """For each image. 0 for a text model."""
