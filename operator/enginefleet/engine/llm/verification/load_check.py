"""Checks that a running server handles the prompt length and the batch size that it was built for, and times it."""

import time
from bisect import bisect_left
from collections.abc import Callable

from enginefleet.api.interface import Measurements, Speed, SpeedBasis
from enginefleet.diagnosis import Failure, Reason, diagnose_text
from enginefleet.engine.llm.planning.limits import LlmLimits
from enginefleet.engine.llm.verification.prompts import Prompt
from enginefleet.engine.triton.server import TritonError

Generate = Callable[[str, int, int], list[str]]
"""Sends a number of copies of a prompt at once, each for the given number of tokens, and returns the answers."""

# Long enough that the first request of a batch still generates when the last one arrives.
_ANSWER_TOKENS = 128
_TOKENS_AFTER_LONGEST = 4
_STEADY_RUNS = 3


def check_load(
    generate: Generate, limits: LlmLimits, short: Prompt, longest: Prompt, *, steady: bool = False
) -> Measurements:
    """Sends the longest prompt, one short request and a full batch, and returns the latency and the throughput."""
    tokens, batch = answer_tokens(limits, short), limits.max_batch_size

    def seconds_at(copies: int) -> float:
        started = time.perf_counter()
        answers = generate(short.text, tokens, copies)
        # NaN logits select a special token at every step, and those are dropped from the text.
        if not all(answers):
            message = f"at batch {copies}, in {limits.dtype}, the model answered {short.text!r} with no text"
            raise Failure(Reason.ACCURACY_LOSS, message)
        return time.perf_counter() - started

    try:  # first, so that it also warms the engine up for the timings
        generate(longest.text, min(_TOKENS_AFTER_LONGEST, limits.max_seq_len - longest.tokens), 1)
    except TritonError as error:
        raise _diagnosed(
            f"built for prompts of {limits.max_input_len} tokens, it fails at {longest.tokens}", error
        ) from error
    print(f"Answered a prompt of {longest.tokens} tokens")
    try:
        alone = seconds_at(1)
    except TritonError as error:
        raise _diagnosed("it fails at batch 1", error) from error
    print("Answered at batch 1")
    try:
        together = min(seconds_at(batch) for _ in range(_STEADY_RUNS if steady else 1))
    except TritonError as error:
        raise _diagnosed(f"built for batch {batch}, it {_breaking_point(seconds_at, batch)}", error) from error
    print(f"Answered at batch {batch}")
    return Measurements(
        latency_milliseconds=round(alone * 1000, 2),
        throughput_per_second=round(batch / together, 1),
        speed=Speed.of(batch / together, SpeedBasis.STEADY if steady else SpeedBasis.BRIEF),
    )


def answer_tokens(limits: LlmLimits, short: Prompt) -> int:
    """Returns the length of the answers that are timed."""
    return min(_ANSWER_TOKENS, limits.max_seq_len - short.tokens)


def _breaking_point(attempt: Callable[[int], object], batch: int) -> str:
    """Finds by bisection the smallest batch that fails, and describes it."""

    def fails(copies: int) -> bool:
        try:
            attempt(copies)
        except TritonError:
            return True
        return False

    first = bisect_left(range(batch), True, lo=1, key=fails)
    return f"works at {first - 1} and fails at {first}" if first > 1 else f"fails at {batch}, and then even at 1"


def _diagnosed(finding: str, error: TritonError) -> Exception:
    """Returns a failure with the error's reason if that is known.

    Otherwise the error may be only a symptom, and it stays a `TritonError` so that the server's log is searched for the
    cause.
    """
    diagnosis = diagnose_text(f"error: {error}", failed=True)
    if diagnosis and diagnosis.reason is not Reason.UNKNOWN:
        return Failure(diagnosis.reason, f"{finding}: {error}")
    return TritonError(f"{finding}: {error}")
