"""Derives all of a language model's limits from its checkpoint and the few options that the user sets."""

import math
from dataclasses import dataclass

from enginefleet.api.spec.llm import DEFAULT_BATCH, Checkpoint, Dtype, LlmOptions
from enginefleet.diagnosis import Failure, Reason

_DEFAULT_TOKENS = 8192
_ANSWER_TOKENS = 512
_TEXT_BESIDE_IMAGES = 64  # the preprocessor's own template, and a short question
_KV_BLOCK_TOKENS = 64  # a multiple of the KV cache's block size


@dataclass(frozen=True)
class LlmLimits:
    """Holds `build.llm` with every default filled in, and the facts of the checkpoint that size its buffers."""

    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int
    dtype: Dtype
    tensor_parallelism: int
    images: int
    """The most images in one request, which is 0 for a text model."""
    visual_tokens: int
    """The number of tokens that one image takes."""
    attention_window: int | None = None
    """The sliding window of every layer, if it is shorter than `max_seq_len`."""
    is_recurrent: bool = False
    """Whether some layers keep a state for each request, in place of a KV cache."""

    @property
    def longest_verified_prompt(self) -> int:
        """The most tokens in a prompt whose answer verification checks and hashes."""
        return min(self.max_input_len, 4096)

    @property
    def encoder_batch(self) -> int:
        return self.max_batch_size * self.images

    @property
    def prompt_table(self) -> int:
        """The number of rows in the prompt table, which holds the visual tokens of a full batch."""
        return self.encoder_batch * self.visual_tokens

    @property
    def max_cached_tokens(self) -> int:
        """The KV cache for a full batch of the longest sequences. A larger one would only waste memory."""
        return self.max_batch_size * math.ceil(self.max_seq_len / _KV_BLOCK_TOKENS) * _KV_BLOCK_TOKENS

    def min_cached_tokens(self, window: int | None) -> int:
        """Returns the smallest useful KV cache with this window: the longest sequence, or a batch of short ones."""
        longest = min(self.max_seq_len, window or self.max_seq_len)
        return max(longest, self.max_batch_size * min(self.images * self.visual_tokens + _KV_BLOCK_TOKENS, longest))


def resolve_limits(checkpoint: Checkpoint, options: LlmOptions) -> LlmLimits:
    """Fills in the defaults, and refuses options that the checkpoint cannot meet."""
    _check_parallelism(checkpoint, options.tensor_parallelism)
    if options.max_images_per_request and not checkpoint.visual_tokens:
        message = f"maxImagesPerRequest is set, but a model of type {checkpoint.model_type} takes no image tensors"
        raise Failure(Reason.INVALID_SPEC, message)
    images = (options.max_images_per_request or 1) if checkpoint.visual_tokens else 0
    shortest = images * checkpoint.visual_tokens + _TEXT_BESIDE_IMAGES if images else 1
    wanted = max(_DEFAULT_TOKENS, (options.max_input_len or shortest) + _ANSWER_TOKENS)
    sequence = options.max_seq_len or min(checkpoint.context_length, wanted)
    _check_lengths(checkpoint, options, sequence)
    if images:
        _check_room_for_images(checkpoint, options, images, sequence)

    default_prompt = max(shortest, sequence - min(_ANSWER_TOKENS, math.ceil(sequence / 4)))
    prompt = options.max_input_len or min(default_prompt, options.max_num_tokens or default_prompt)
    batch = options.max_batch_size or min(DEFAULT_BATCH, options.max_num_tokens or DEFAULT_BATCH)
    return LlmLimits(
        max_batch_size=batch,
        max_input_len=prompt,
        max_seq_len=sequence,
        max_num_tokens=min(options.max_num_tokens or max(_DEFAULT_TOKENS, prompt, batch), batch * sequence),
        dtype=_dtype(checkpoint, options),
        tensor_parallelism=options.tensor_parallelism,
        images=images,
        visual_tokens=checkpoint.visual_tokens,
        attention_window=window if (window := checkpoint.attention_window) and window < sequence else None,
        is_recurrent=bool(checkpoint.recurrent_state),
    )


def _dtype(checkpoint: Checkpoint, options: LlmOptions) -> Dtype:
    if not checkpoint.visual_tokens:
        return options.dtype or ("float16" if checkpoint.dtype == "float32" else checkpoint.dtype)
    if options.dtype not in (None, "float16"):
        message = f"dtype is {options.dtype}, but the vision encoder gives float16, which the language model must match"
        raise Failure(Reason.INVALID_SPEC, message)
    return "float16"


def _check_parallelism(checkpoint: Checkpoint, ranks: int) -> None:
    heads, kv_heads = checkpoint.heads, checkpoint.kv_heads
    possible = [n for n in range(1, 17) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if ranks not in possible:
        raise Failure(
            Reason.INVALID_SPEC,
            f"tensorParallelism {ranks} cannot split {heads} attention heads and {kv_heads} KV heads evenly;"
            f" it can be {', '.join(map(str, possible))}",
        )


def _check_lengths(checkpoint: Checkpoint, options: LlmOptions, sequence: int) -> None:
    context = f"the checkpoint's context length of {checkpoint.context_length}"
    if sequence > checkpoint.context_length:
        raise Failure(Reason.TOKEN_LIMIT_EXCEEDED, f"maxSeqLen {sequence} is above {context}")
    if (prompt := options.max_input_len or 1) >= sequence:
        message = f"maxInputLen {prompt} + 1 token of answer = {prompt + 1} is above {context}"
        raise Failure(Reason.TOKEN_LIMIT_EXCEEDED, message)


def _check_room_for_images(checkpoint: Checkpoint, options: LlmOptions, images: int, sequence: int) -> None:
    needed = images * checkpoint.visual_tokens + _TEXT_BESIDE_IMAGES
    sequence_name = "maxSeqLen" if options.max_seq_len else "the checkpoint's context length"
    bounds = {
        f"maxInputLen is {options.max_input_len}": options.max_input_len,
        f"maxNumTokens is {options.max_num_tokens}": options.max_num_tokens,
        f"{sequence_name} is {sequence}, answer included": sequence - 1,
    }
    for description, bound in bounds.items():
        if bound and bound < needed:
            raise Failure(
                Reason.TOKEN_LIMIT_EXCEEDED,
                f"a prompt needs {images} x {checkpoint.visual_tokens} visual tokens"
                f" + {_TEXT_BESIDE_IMAGES} of text = {needed}, but {description}",
            )
