"""The load check sends prompts at the model's limits, and reports where a server fails."""

import re

import pytest

from enginefleet.diagnosis import Reason
from enginefleet.engine.llm.verification.load_check import check_load
from enginefleet.engine.llm.verification.prompts import Prompt, choose_prompts
from enginefleet.engine.triton.server import TritonError
from tests.unit.engine.llm.configs import LLAVA, SMOLLM, VILA, limits, refusal

SHORT, LONGEST = Prompt("short", 600), Prompt("longest", 2048)
BUILT = limits(LLAVA, max_batch_size=32, max_input_len=2048, max_seq_len=2560)
OUTSIDE = "setInputShape: Runtime dimension does not satisfy any optimization profile."
TOKENIZERS = {
    "words": lambda text: len(re.findall(r"\w+|\S", text)),
    "words after a start token": lambda text: 1 + len(re.findall(r"\w+|\S", text)),
    "characters": len,
}


class Model:
    def __init__(self, fails=lambda prompt, copies: False, error=OUTSIDE):
        self.fails, self.error, self.calls = fails, error, []

    def __call__(self, prompt, tokens, copies):
        self.calls.append((prompt, tokens, copies))
        if self.fails(prompt, copies):
            raise TritonError(self.error)
        return ["text"] * copies


def counter(count):
    return lambda texts: [count(text) for text in texts]


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("length", [2, 3, 30, 767, 768])
def test_the_longest_prompt_is_exactly_the_limit(tokenizer, length):
    count = TOKENIZERS[tokenizer]
    short, longest = choose_prompts(limits(SMOLLM, max_input_len=length), counter(count))
    assert count(longest.text) == longest.tokens == length
    assert count(short.text) == short.tokens <= length
    assert short.text.startswith("Count") == (length >= 30)


def test_prompts_place_every_image_and_count_its_tokens():
    def count(text):
        return len(text.split()) + 195 * text.count("<image>")

    short, longest = choose_prompts(limits(VILA, max_images_per_request=4, max_input_len=1000), counter(count))
    assert short.text.count("<image>\n") == longest.text.count("<image>\n") == 4
    assert longest.text.split().count("a") == 1000 - 4 * 196


def test_a_template_that_leaves_no_room_for_a_word():
    found = refusal(choose_prompts, limits(LLAVA, max_input_len=640), counter(lambda text: 650 + len(text)))
    message = "a prompt of one word has 651 tokens after preprocessing, but maxInputLen is 640"
    assert found == (Reason.TOKEN_LIMIT_EXCEEDED, message)


def test_a_working_model_answers_the_longest_prompt_then_one_then_a_full_batch(monkeypatch):
    clock = iter([0, 0.25, 1, 3])
    monkeypatch.setattr(
        "enginefleet.engine.llm.verification.load_check.time", type("time", (), {"perf_counter": clock.__next__})
    )
    measured = check_load(model := Model(), BUILT, SHORT, LONGEST)
    assert model.calls == [("longest", 4, 1), ("short", 128, 1), ("short", 128, 32)]
    assert measured.latency_milliseconds == 250
    assert measured.throughput_per_second == 16


def test_no_request_asks_for_more_than_a_sequence_holds():
    check_load(model := Model(), limits(LLAVA, max_seq_len=641), SHORT, Prompt("longest", 640))
    assert [tokens for _, tokens, _ in model.calls] == [1, 41, 41]


@pytest.mark.parametrize("first_failing", [2, 7, 31, 32])
def test_the_smallest_failing_batch_is_reported(first_failing):
    model = Model(lambda _, copies: copies >= first_failing)
    assert refusal(check_load, model, BUILT, SHORT, LONGEST) == (
        Reason.SHAPE_OUTSIDE_PROFILE,
        f"built for batch 32, it works at {first_failing - 1} and fails at {first_failing}: {OUTSIDE}",
    )
    assert len(model.calls) <= 3 + 5


def test_a_server_that_dies_at_the_full_batch_is_not_said_to_fail_at_1():
    model = Model(lambda *_: any(copies == 32 for _, _, copies in model.calls), "Socket closed")
    with pytest.raises(TritonError, match="built for batch 32, it fails at 32, and then even at 1: Socket closed"):
        check_load(model, BUILT, SHORT, LONGEST)


def test_a_prompt_that_is_too_long_for_the_engine():
    error = "Prompt length (2048) exceeds maximum input length (1024)."
    found = refusal(check_load, Model(lambda prompt, _: prompt == "longest", error), BUILT, SHORT, LONGEST)
    assert found == (Reason.TOKEN_LIMIT_EXCEEDED, f"built for prompts of 2048 tokens, it fails at 2048: {error}")


def test_one_empty_answer_in_a_batch_is_a_loss_of_accuracy():
    def generate(prompt, tokens, copies):
        return ["" if index == 20 else "text" for index in range(copies)]

    found = refusal(check_load, generate, BUILT, SHORT, LONGEST)
    assert found == (Reason.ACCURACY_LOSS, "at batch 32, in float16, the model answered 'short' with no text")
