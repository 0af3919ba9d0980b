"""Times a language model's first token, and its whole answers, against the number of requests in flight."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from enginefleet.api.interface import CurvePoint, Measurements, SpeedBasis
from enginefleet.engine.llm.planning.limits import LlmLimits
from enginefleet.engine.llm.verification.load_check import Generate, answer_tokens
from enginefleet.engine.llm.verification.prompts import Prompt
from enginefleet.engine.load_curve import curve_point, loads_up_to, timed_points, with_shape

_TOKENS_OF_OTHERS = {SpeedBasis.BRIEF: 8, SpeedBasis.STEADY: 32}
_TRIES_ALONE = {SpeedBasis.BRIEF: 2, SpeedBasis.STEADY: 8}


def with_curve(measured: Measurements, generate: Generate, limits: LlmLimits, short: Prompt) -> Measurements:
    """Adds the curve to what the load check measured.

    That check timed whole answers alone and at full batch. Other loads take seconds, so only a steady speed has them.
    """
    speed, tokens, batch = measured.speed, answer_tokens(limits, short), limits.max_batch_size
    assert speed
    known = {1: (measured.latency_milliseconds or 0) / 1000, batch: batch / speed.requests_per_second}
    basis = speed.basis

    def seconds_for(length: int, copies: int) -> float:
        started = time.perf_counter()
        generate(short.text, length, copies)
        return time.perf_counter() - started

    def first_token(others: int) -> float:
        """Times answers of one token, one after another, for as long as the other requests generate."""
        if not others:
            return min(seconds_for(1, 1) for _ in range(_TRIES_ALONE[basis]))
        with ThreadPoolExecutor(1) as background:
            generating = background.submit(generate, short.text, min(_TOKENS_OF_OTHERS[basis], tokens), others)
            waits = [seconds_for(1, 1)]
            while not generating.done():
                waits.append(seconds_for(1, 1))
            generating.result()
        return statistics.median(waits)

    def time_point(load: int) -> CurvePoint:
        return curve_point(load, first_token(load - 1), known.get(load) or seconds_for(tokens, load))

    curve = timed_points(loads_up_to(batch) if basis == SpeedBasis.STEADY else [*known], time_point)
    speed = with_shape(speed, f"a prompt of {short.tokens} tokens, an answer of {tokens}")
    return measured.replace(speed=speed.replace(curve=curve if curve and curve[0].in_flight == 1 else None))
