"""An engine's answers are compared with the reference. The simulated engine shares no code with the reference."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from e2e.models.checkpoints import TINY_LLAMA, llama_tensors, tiny_llama, write_tensors
from e2e.simulation.inside_llm.greedy import Greedy
from e2e.simulation.inside_llm.network import Network
from e2e.simulation.inside_llm.tokenizer import AutoTokenizer
from enginefleet.api.spec.llm import NO_REFERENCE, PromptCheck
from enginefleet.diagnosis import Failure
from enginefleet.engine.llm.checkpoint.transformers4 import to_v4_config
from enginefleet.engine.llm.verification.completions import Completion
from enginefleet.engine.llm.verification.prompts import Prompt
from enginefleet.engine.llm.verification.teacher_forcing import TeacherForcing
from tests.unit.engine.llm.configs import refusal
from tests.unit.engine.llm.verification.without_server import budget, checked

ROPE = {"rope_parameters": {"rope_theta": 500000.0, "rope_type": "linear", "factor": 2.0}}
SAVED = TINY_LLAMA | ROPE
CONVERTED = to_v4_config(SAVED)
NONSENSE = "word7 word99 word31 word4 word200 word18"


@pytest.fixture
def source(tmp_path):
    return configured(tiny_llama(tmp_path / "source"))


def configured(source: Path, **changes) -> Path:
    (source / "config.json").write_text(json.dumps(SAVED | changes))
    return source


def engine(source: Path, config: dict = CONVERTED, dtype: str = "float16", error: float = 0):
    greedy, tokenizer = Greedy(Network(config, source, dtype, error)), AutoTokenizer(source)

    def complete(prompt: str, tokens: int) -> str:
        answer = greedy.continuation(tokenizer.encode(prompt), None, 0)
        return tokenizer.decode(answer.token(index, None) for index in range(tokens))

    return complete


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_passes(source, dtype):
    found = checked(source, engine(source, dtype=dtype))

    assert found.compared_with == "The original checkpoint in FP32 on the CPU, after prompts of up to 380 tokens"
    assert found.not_checked is None
    assert found.real_samples is False


@pytest.mark.parametrize(
    "fault",
    [
        {"config": SAVED},  # not rewritten for transformers 4
        {"config": CONVERTED | {"rope_theta": 1e6}},
        {"config": CONVERTED | {"rope_scaling": None}},
        {"config": CONVERTED | {"num_hidden_layers": 1}},
        {"error": 0.1},
    ],
    ids=["rope_parameters ignored", "twice the base", "scaling lost", "a layer lost", "weights 10% off"],
)
def test_a_faulty_engine_is_refused_with_the_answers_that_prove_it(source, fault):
    with pytest.raises(Failure) as caught:
        checked(source, engine(source, **fault))

    assert caught.value.reason == "AccuracyLoss"
    assert "after prompts of 96 to 380 tokens" in caught.value.message
    assert "but the reference prefers" in caught.value.evidence[0]


def test_an_engine_that_is_wrong_only_after_long_prompts_is_refused(source):
    right, wrong = engine(source), engine(source, SAVED)
    message = refusal(checked, source, lambda text, n: (wrong if len(text.split()) > 250 else right)(text, n))[1]

    assert "of 96 to 380 tokens" in message
    assert "of 1 to 95 tokens" not in message


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: "", lambda _: NONSENSE, lambda text: text.split()[0], lambda text: f"{text.split()[0]} {NONSENSE}"],
    ids=["empty", "nonsense", "ends after a token", "right only in its first token"],
)
def test_answers_that_are_not_the_models_are_refused(source, corrupt):
    right = engine(source)
    assert "not the reference's choice" in refusal(checked, source, lambda *asked: corrupt(right(*asked)))[1]


@pytest.mark.parametrize("within", [budget, partial(budget, memory_bytes=0)], ids=["reference", "no reference"])
def test_one_empty_answer_and_one_of_nonsense_never_pass(source, within):
    reason, _ = refusal(checked, source, lambda text, _: NONSENSE * text.startswith("Count"), within())
    assert reason == "AccuracyLoss"


def test_the_users_prompts_are_compared_too(source):
    right, checks = engine(source), [PromptCheck(prompt="word1 word2 word3", contains="word")]
    assert checked(source, right, checks=checks).real_samples

    def wrong_on_theirs(text, tokens):
        return NONSENSE if text == checks[0].prompt else right(text, tokens)

    assert refusal(checked, source, wrong_on_theirs, checks=checks)[0] == "AccuracyLoss"


@pytest.mark.parametrize(
    ("changes", "within", "why"),
    [
        ({}, {"memory_bytes": 100 << 20}, "MiB of host memory, and 100 MiB are free"),
        ({}, {"seconds": 60, "operations_per_second": 1e6}, "more than build.timeoutSeconds leaves"),
        ({"model_type": "starcoder2"}, {}, "but not starcoder2"),
        ({"hidden_act": "relu"}, {}, "the activation relu"),
        ({"num_hidden_layers": 3}, {}, "model.layers.2.input_layernorm.weight, which the checkpoint lacks"),
        ({"head_dim": 6}, {}, "cannot fit the tensors to the configuration"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, {}, "weights in AWQ"),
    ],
)
def test_the_status_says_why_there_was_no_reference(source, changes, within, why):
    found = checked(configured(source, **changes), engine(source), budget(**within))

    assert found.compared_with == NO_REFERENCE
    assert found.real_samples is False
    assert why in found.not_checked
    assert found.answer_hashes


def test_a_tensor_that_the_reference_would_leave_out_is_no_reason_to_refuse(source):
    tensors = llama_tensors(TINY_LLAMA) | {"model.layers.0.self_attn.sinks": np.ones(4)}
    write_tensors(source / "model.safetensors", tensors)
    assert "does not know the tensor model.layers.0.self_attn.sinks" in checked(source, engine(source)).not_checked


def test_a_slow_cpu_shortens_the_prompt_and_the_status_says_so(source):
    found = checked(source, engine(source), budget(operations_per_second=1e7), max_input_len=1200)

    longest = int(found.compared_with.split()[-2])
    assert 950 < longest <= 1024
    assert found.not_checked == f"The answers to prompts of {longest + 1} to 1200 tokens"


def test_limits_that_leave_room_for_one_word(source):
    assert "up to 1 tokens" in checked(source, engine(source), max_input_len=1, max_seq_len=2).compared_with


def test_a_checkpoint_with_nan_is_refused(source, tmp_path):
    right = engine(shutil.copytree(source, tmp_path / "sound"))
    write_tensors(source / "model.safetensors", llama_tensors(TINY_LLAMA) | {"model.norm.weight": np.full(32, np.nan)})
    assert "NaN" in refusal(checked, source, right)[1]


class Pieces:
    """Like SentencePiece, it puts a space before a text and drops it again. The last token is a special one."""

    PIECES = (" a", " ab", "b", "a", " ", "")

    def encode(self, text, add_special_tokens=True):
        return [self.PIECES.index(piece) for piece in re.findall(" ab| a|a|b", f" {text}")]

    def decode(self, tokens, skip_special_tokens):
        return "".join(self.PIECES[token] for token in tokens).removeprefix(" ")


@pytest.mark.parametrize(
    ("text", "best", "gap"),
    [("ab", " ab", 0), ("ab", " a", 0), ("ab", "b", 9), ("a", " ab", 9), ("", "", 0), ("", " a", 9)],
)
def test_any_tokenization_of_the_text_counts(text, best, gap):
    forcing = TeacherForcing([Completion(Prompt("a", 1), text, 1)], Pieces())
    logits = np.array([[9.0 * (piece == best) for piece in Pieces.PIECES]])
    assert [token.gap for token in forcing.score(logits)] == [gap]
