"""Hold a language model's greedy answers against the reference's logits."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from enginefleet.api.spec.llm import Checkpoint
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.checkpoint.quantization import schemes_in
from enginefleet.engine.llm.verification.completions import Completion
from enginefleet.engine.llm.verification.reference import NoReferenceError
from enginefleet.engine.llm.verification.reference.budget import ReferenceBudget
from enginefleet.engine.llm.verification.reference.model import ReferenceModel
from enginefleet.engine.llm.verification.teacher_forcing import ScoredToken, TeacherForcing
from enginefleet.engine.llm.verification.tokenizer import Tokenizer

# The largest mean regret, in logits. docs/llm.md has what sound and spoiled models come to.
_MAX_MEAN_GAP, _MAX_MEAN_GAP_IN_FP8 = 0.03, 0.06
_FP8 = "FP8"
_MAX_TOKEN_GAP = 3.0  # so that one token, such as one that rounding sent to another expert, refuses no engine
_MIN_GROUP_TOKENS = 150  # a group with fewer still has the allowance of this many
_EVIDENCE_LINES, _QUOTED_CHARACTERS = 3, 60


def compare_with_reference(
    source: Path, checkpoint: Checkpoint, replies: Sequence[Completion], tokenizer: Tokenizer, budget: ReferenceBudget
) -> int:
    """Returns the length of the longest prompt that could be compared."""
    if checkpoint.visual_tokens:
        raise NoReferenceError("the reference takes no images, and this model needs one in each request")
    if not all(name.startswith(_FP8) for name in schemes_in(checkpoint.quantization)):
        raise NoReferenceError(f"the reference does not read weights in {checkpoint.quantization}")
    network, wanted = ReferenceModel(source), max(reply.prompt.tokens for reply in replies)
    longest = budget.longest_prompt(network, wanted, sum(reply.max_tokens for reply in replies))
    affordable = [reply for reply in replies if reply.prompt.tokens <= longest]
    replay = TeacherForcing(affordable, tokenizer)
    try:
        logits = network.logits(replay.tree, replay.nodes, budget.check_time)
    except (LookupError, TypeError, ValueError) as error:
        raise NoReferenceError(f"the reference cannot fit the tensors to the configuration: {error!r}") from error
    if not np.isfinite(logits).all():
        raise Failure(Reason.ACCURACY_LOSS, "the checkpoint itself gives NaN or infinite logits, even in FP32")
    _check_mean_gap(replay.choices(logits), _MAX_MEAN_GAP_IN_FP8 if checkpoint.quantization else _MAX_MEAN_GAP)
    return max(reply.prompt.tokens for reply in affordable)


def _check_mean_gap(choices: Sequence[ScoredToken], allowed: float) -> None:
    """Long prompts are judged apart, since a wrong rope setting leaves the short ones nearly right."""
    longest = max(choice.reply.prompt.tokens for choice in choices)
    middle, faults = longest // 4, []
    for shortest, most in ((middle + 1, longest), (1, middle)):
        if not (group := [choice for choice in choices if shortest <= choice.reply.prompt.tokens <= most]):
            continue
        regrets = [min(choice.regret, _MAX_TOKEN_GAP) for choice in group]
        mean = fmean(regrets + [0] * (_MIN_GROUP_TOKENS - len(group)))
        finding = (
            f"after prompts of {shortest} to {most} tokens, {np.count_nonzero(regrets)} of {len(group)} tokens are not"
            f" the reference's choice, by {mean:.4f} logits on average, where rounding explains {allowed}"
        )
        print(f"Compared with the reference: {finding}")
        faults += [finding] * (mean > allowed)
    if faults:
        worst = sorted(choices, key=lambda choice: -choice.regret)[:_EVIDENCE_LINES]
        raise Failure(Reason.ACCURACY_LOSS, "; ".join(faults), [_evidence(choice) for choice in worst])


def _evidence(choice: ScoredToken) -> str:
    prompt, start = choice.reply.prompt, max(len(choice.before) - _QUOTED_CHARACTERS, 0)
    answer = choice.reply.text[start : len(choice.before) + _QUOTED_CHARACTERS // 2]
    return (
        f"after {prompt.tokens} tokens that end in {prompt.text[-_QUOTED_CHARACTERS:]!r}, the engine answered {answer!r}, but the"
        f" reference prefers {choice.preferred[start:]!r} by {choice.regret:.1f} logits"
    )
