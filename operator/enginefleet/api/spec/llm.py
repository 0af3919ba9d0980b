"""A language model's build limits, and what its checkpoint says of itself."""

from typing import Literal

from pydantic import Field

from enginefleet.api.schema import Schema, ValidationRule

Dtype = Literal["float16", "bfloat16", "float32"]
Backend = Literal["tensorrt", "pytorch"]
DEFAULT_BATCH = 8
_MOST_TOKENS = 1 << 24


def _within_a_step(name: str, field: str, why: str) -> ValidationRule:
    return ValidationRule(
        f"must not be above maxNumTokens, since {why}",
        f"!has(self.{field}) || !has(self.maxNumTokens) || self.{field} <= self.maxNumTokens",
        lambda llm: None in (getattr(llm, name), llm.max_num_tokens) or getattr(llm, name) <= llm.max_num_tokens,
        field=field,
    )


class LlmOptions(Schema):
    backend: Backend | None = None
    """`tensorrt` compiles engines, and `pytorch` loads the checkpoint itself. By default, engines where the runtime
    can build them for this checkpoint."""
    max_batch_size: int | None = Field(None, ge=1, le=65536)
    """Requests that generate at once. 8 by default."""
    max_input_len: int | None = Field(None, ge=1, le=_MOST_TOKENS)
    """The longest prompt in tokens, visual tokens included. By default, maxSeqLen less room for an answer."""
    max_seq_len: int | None = Field(None, ge=2, le=_MOST_TOKENS)
    """The longest prompt and answer together. By default, the checkpoint's context length, up to 8192."""
    max_num_tokens: int | None = Field(None, ge=1, le=_MOST_TOKENS)
    """Tokens that one step may process, over the whole batch. By default 8192, or the longest prompt."""
    max_images_per_request: int | None = Field(None, ge=1, le=64)
    """For a vision-language model. 1 by default."""
    dtype: Dtype | None = None
    """By default the checkpoint's, but `float16` in place of `float32` and for a vision-language model."""
    tensor_parallelism: int = Field(1, ge=1, le=16)
    """GPUs of one class, on one node, that share the model in each pod."""

    rules = (
        ValidationRule(
            "must be below maxSeqLen, which counts the prompt and the answer together",
            "!has(self.maxInputLen) || !has(self.maxSeqLen) || self.maxInputLen < self.maxSeqLen",
            lambda llm: None in (llm.max_input_len, llm.max_seq_len) or llm.max_input_len < llm.max_seq_len,
            field="maxInputLen",
        ),
        _within_a_step("max_input_len", "maxInputLen", "a prompt is read in one step"),
        _within_a_step("max_batch_size", "maxBatchSize", "each request of a batch takes a token of every step"),
    )


class CachedLayers(Schema):
    """Layers whose KV caches are alike."""

    layers: int = 1
    """How many there are."""
    kv_heads: int
    """Key and value heads in each."""
    head_size: int
    """The width of one head."""
    window: int | None = None
    """The most tokens that each keeps, if it has a sliding window."""


class Checkpoint(Schema):
    """What a Hugging Face checkpoint's configuration says, as far as limits and memory depend on it."""

    model_type: str
    """`model_type` in its config.json, such as `llama`."""
    dtype: Dtype
    """The type of its weights."""
    context_length: int
    """The most tokens that it can attend to."""
    layers: int
    """Its decoder layers."""
    heads: int
    """Attention heads in each layer."""
    kv_heads: int
    """Key and value heads in each layer, or in most of those with a KV cache."""
    head_size: int
    """The width of one head."""
    parameters: int
    """The number of its weights."""
    visual_tokens: int = 0
    """For each image. 0 for a text model."""
    image_size: int = 0
    """The height and width, in pixels, that the vision encoder takes."""
    architecture: str | None = None
    """The first of its `architectures`, such as `LlamaForCausalLM`."""
    has_own_code: bool | None = None
    """Whether an `auto_map` offers code of its own, which is never fetched."""
    quantization: str | None = None
    """Such as `FP8` or `NVFP4`, or `FP8+NVFP4` where layers differ."""
    weight_bytes: int | None = None
    """The size of quantised weights."""
    attention_window: int | None = None
    """The most tokens that each layer attends to, where that is fewer than the context."""
    not_for_engines: str | None = None
    """A setting that an engine would lose."""
    needs_newer_runtime: str | None = None
    """A setting that TensorRT-LLM reads only from 1.3."""
    kv_cache: list[CachedLayers] | None = None
    """Set unless every layer keeps every token in the same shape."""
    kv_cache_bits: int | None = None
    """For each value of a quantised KV cache."""
    recurrent_state: int | None = None
    """The values that Mamba and linear-attention layers keep for each request, in place of a KV cache."""

    @property
    def cached_layers(self) -> list[CachedLayers]:
        if self.kv_cache is not None:
            return self.kv_cache
        return [CachedLayers(layers=self.layers, kv_heads=self.kv_heads, head_size=self.head_size)]


class PromptCheck(Schema):
    prompt: str = Field(min_length=1, max_length=4096)
    """With `protocol: openai` and a chat template, a user's message. Otherwise, text to continue."""
    contains: str = Field(min_length=1, max_length=256)
    """What the first 64 tokens of the greedy answer must contain, in any case of letters."""


NO_REFERENCE = "Only the answers of other GPU classes, where there are any"
"""`comparedWith` of a language model for which no reference could be run."""
HASH_DIGITS = 2
"""For each answer in `answerHashes`."""
