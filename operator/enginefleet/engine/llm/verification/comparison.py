"""Compares a language model's greedy answers with the logits of the reference."""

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

# docs/project/benchmarks.md has the mean logit gaps of correct and faulty models.
_MAX_MEAN_GAP, _MAX_MEAN_GAP_IN_FP8 = 0.03, 0.06
_FP8 = "FP8"
_MAX_TOKEN_GAP = 3.0  # caps an outlier, such as a token that rounding routed to another expert
_MIN_GROUP_TOKENS = 150  # a smaller group is averaged as if it had this many
_EVIDENCE_LINES, _QUOTED_CHARACTERS = 3, 60


def compare_with_reference(
    source: Path,
    checkpoint: Checkpoint,
    completions: Sequence[Completion],
    tokenizer: Tokenizer,
    budget: ReferenceBudget,
) -> int:
    """Refuses answers that the reference would not give, and returns the length of the longest prompt compared.

    It raises `NoReferenceError` if the reference cannot run this checkpoint within the budget.
    """
    if checkpoint.visual_tokens:
        raise NoReferenceError("the reference takes no images, and this model needs one in each request")
    if not all(name.startswith(_FP8) for name in schemes_in(checkpoint.quantization)):
        raise NoReferenceError(f"the reference does not read weights in {checkpoint.quantization}")
    model, wanted = ReferenceModel(source), max(completion.prompt.tokens for completion in completions)
    longest = budget.longest_prompt(model, wanted, sum(completion.max_tokens for completion in completions))
    affordable = [completion for completion in completions if completion.prompt.tokens <= longest]
    forcing = TeacherForcing(affordable, tokenizer)
    try:
        logits = model.logits(forcing.tree, forcing.nodes, budget.check_time)
    except (LookupError, TypeError, ValueError) as error:
        raise NoReferenceError(f"the reference cannot fit the tensors to the configuration: {error!r}") from error
    if not np.isfinite(logits).all():
        raise Failure(Reason.ACCURACY_LOSS, "the checkpoint itself gives NaN or infinite logits, even in FP32")
    _check_mean_gap(forcing.score(logits), _MAX_MEAN_GAP_IN_FP8 if checkpoint.quantization else _MAX_MEAN_GAP)
    return max(completion.prompt.tokens for completion in affordable)


def _check_mean_gap(tokens: Sequence[ScoredToken], allowed: float) -> None:
    """Refuses a mean logit gap above `allowed`.

    Long and short prompts are averaged separately, since a wrong RoPE setting leaves the short ones nearly right.
    """
    longest = max(token.completion.prompt.tokens for token in tokens)
    middle, faults = longest // 4, []
    for shortest, limit in ((middle + 1, longest), (1, middle)):
        if not (group := [token for token in tokens if shortest <= token.completion.prompt.tokens <= limit]):
            continue
        gaps = [min(token.gap, _MAX_TOKEN_GAP) for token in group]
        mean = fmean(gaps + [0] * (_MIN_GROUP_TOKENS - len(group)))
        finding = (
            f"after prompts of {shortest} to {limit} tokens, {np.count_nonzero(gaps)} of {len(group)} tokens are not"
            f" the reference's choice, by {mean:.4f} logits on average, where rounding explains {allowed}"
        )
        print(f"Compared with the reference: {finding}")
        faults += [finding] * (mean > allowed)
    if faults:
        worst = sorted(tokens, key=lambda token: -token.gap)[:_EVIDENCE_LINES]
        raise Failure(Reason.ACCURACY_LOSS, "; ".join(faults), [_evidence(token) for token in worst])


def _evidence(token: ScoredToken) -> str:
    prompt, start = token.completion.prompt, max(len(token.before) - _QUOTED_CHARACTERS, 0)
    answer = token.completion.text[start : len(token.before) + _QUOTED_CHARACTERS // 2]
    return (
        f"after {prompt.tokens} tokens that end in {prompt.text[-_QUOTED_CHARACTERS:]!r}, the engine answered"
        f" {answer!r}, but the reference prefers {token.preferred[start:]!r} by {token.gap:.1f} logits"
    )
