"""A language model's curve has the first token's latency, and the rate of whole answers."""

import threading
import time

import pytest

from enginefleet.api.interface import Measurements, Speed
from enginefleet.engine.llm.verification.first_token import with_curve
from enginefleet.engine.llm.verification.prompts import Prompt
from enginefleet.engine.triton.server import TritonError
from tests.unit.engine.llm.configs import SMOLLM, limits


def speed_of(generate, basis):
    measured = Measurements(latency_milliseconds=500, speed=Speed(requests_per_second=10, basis=basis))
    return with_curve(measured, generate, limits(SMOLLM, max_batch_size=8), Prompt("short", 20)).speed


def test_the_first_token_is_timed_while_the_other_requests_generate():
    busy, others = threading.Event(), []

    def generate(prompt, tokens, copies):
        if tokens > 1:
            others.append(copies)
            busy.set()
            time.sleep(0.1)
        elif busy.is_set():
            time.sleep(0.02)

    speed = speed_of(generate, "Brief")
    assert speed.shape == "a prompt of 20 tokens, an answer of 128"
    assert [(point.in_flight, point.requests_per_second) for point in speed.curve] == [(1, 2), (8, 10)]
    assert speed.curve[0].latency_ms < 20 <= speed.curve[1].latency_ms
    assert others == [7]


@pytest.mark.parametrize(("failing", "loads"), [(None, [1, 2, 4, 8]), (3, [1, 2, 8]), (1, [])])
def test_a_steady_curve_has_each_load_that_can_be_timed(failing, loads):
    def generate(prompt, tokens, copies):
        if copies == failing:
            raise TritonError("Socket closed")

    assert [point.in_flight for point in speed_of(generate, "Steady").curve or []] == loads
