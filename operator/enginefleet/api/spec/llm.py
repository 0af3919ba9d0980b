"""A language model's build options, and the facts that are read from its checkpoint."""

from typing import Literal

from pydantic import Field

from enginefleet.api.schema import Schema, ValidationRule

Dtype = Literal["float16", "bfloat16", "float32"]
Backend = Literal["tensorrt", "pytorch"]
DEFAULT_BATCH = 8
_MAX_TOKENS = 1 << 24


def _within_a_step(name: str, field: str, why: str) -> ValidationRule:
    return ValidationRule(
        f"must not be above maxNumTokens, since {why}",
        f"!has(self.{field}) || !has(self.maxNumTokens) || self.{field} <= self.maxNumTokens",
        lambda llm: None in (getattr(llm, name), llm.max_num_tokens) or getattr(llm, name) <= llm.max_num_tokens,
        field=field,
    )


class LlmOptions(Schema):
    backend: Backend | None = None
    """`tensorrt` compiles engines, and `pytorch` loads the checkpoint itself. The default is `tensorrt` where the
    runtime can build engines for this checkpoint."""
    max_batch_size: int | None = Field(None, ge=1, le=65536)
    """The number of requests that generate at once. The default is 8."""
    max_input_len: int | None = Field(None, ge=1, le=_MAX_TOKENS)
    """The longest prompt in tokens, visual tokens included. The default is `maxSeqLen` less room for an answer."""
    max_seq_len: int | None = Field(None, ge=2, le=_MAX_TOKENS)
    """The longest prompt and answer together, in tokens. The default is the checkpoint's context length, up to 8192."""
    max_num_tokens: int | None = Field(None, ge=1, le=_MAX_TOKENS)
    """The number of tokens that one step may process, over the whole batch. The default is 8192, or the longest prompt
    if that is more."""
    max_images_per_request: int | None = Field(None, ge=1, le=64)
    """The number of images that a request to a vision-language model may have. The default is 1."""
    dtype: Dtype | None = None
    """The data type to compute in. The default is the checkpoint's, but `float16` in place of `float32` and for a
    vision-language model."""
    tensor_parallelism: int = Field(1, ge=1, le=16)
    """The number of GPUs over which each pod splits the model. They must be of one class, on one node."""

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
    """A group of layers whose KV caches have the same shape."""

    layers: int = 1
    """The number of layers in the group."""
    kv_heads: int
    """The number of key and value heads in each layer."""
    head_size: int
    """The width of one head."""
    window: int | None = None
    """The most tokens that each layer keeps, if it has a sliding window."""


class Checkpoint(Schema):
    """The facts in a Hugging Face checkpoint's configuration on which limits and memory depend."""

    model_type: str
    """The `model_type` in its config.json, such as `llama`."""
    dtype: Dtype
    """The data type of its weights."""
    context_length: int
    """The most tokens that it can attend to."""
    layers: int
    """The number of decoder layers."""
    heads: int
    """The number of attention heads in each layer."""
    kv_heads: int
    """The number of key and value heads in each layer, or in most of those with a KV cache."""
    head_size: int
    """The width of one head."""
    parameters: int
    """The number of parameters."""
    visual_tokens: int = 0
    """The number of tokens that each image takes. It is 0 for a text model."""
    image_size: int = 0
    """The height and width, in pixels, that the vision encoder takes."""
    architecture: str | None = None
    """The first of its `architectures`, such as `LlamaForCausalLM`."""
    has_own_code: bool | None = None
    """Whether its `auto_map` names custom code, which is never fetched."""
    quantization: str | None = None
    """The quantization, such as `FP8` or `NVFP4`, or `FP8+NVFP4` where layers differ."""
    weight_bytes: int | None = None
    """The size of the weights, if they are quantized."""
    attention_window: int | None = None
    """The most tokens that each layer attends to, where that is fewer than the context."""
    not_for_engines: str | None = None
    """A setting of the checkpoint that a TensorRT engine would lose, if it has one."""
    needs_newer_runtime: str | None = None
    """A setting of the checkpoint that TensorRT-LLM reads only from 1.3, if it has one."""
    kv_cache: list[CachedLayers] | None = None
    """The KV cache by group of layers. It is absent if every layer keeps every token in the same shape."""
    kv_cache_bits: int | None = None
    """The bits for each value of the KV cache, if it is quantized."""
    recurrent_state: int | None = None
    """The number of values that Mamba and linear-attention layers keep for each request, in place of a KV cache."""

    @property
    def cached_layers(self) -> list[CachedLayers]:
        if self.kv_cache is not None:
            return self.kv_cache
        return [CachedLayers(layers=self.layers, kv_heads=self.kv_heads, head_size=self.head_size)]


class PromptCheck(Schema):
    prompt: str = Field(min_length=1, max_length=4096)
    """The text to continue. With `protocol: openai` and a chat template, it is sent as a user's message."""
    contains: str = Field(min_length=1, max_length=256)
    """Text that the first 64 tokens of the greedy answer must contain. Case is ignored."""


NO_REFERENCE = "Only the answers of other GPU classes, where there are any"
"""The `comparedWith` of a language model for which no reference could be run."""
HASH_DIGITS = 2
"""The number of hexadecimal digits for each answer in `answerHashes`."""
