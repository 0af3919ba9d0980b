"""Keeps a language model off the GPUs whose answers clearly differ from the other GPUs'.

This check stands in where verification had no reference. An engine that passed a reference is never outvoted.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from textwrap import wrap

from enginefleet.api.gpunode import EngineReport, EngineState
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.spec.llm import HASH_DIGITS, NO_REFERENCE
from enginefleet.controller.decide.placement.eligibility import NodeEngine
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.diagnosis import Reason
from enginefleet.engine.llm.verification.prompts import continues_counting

_MAX_DIFFERENT_SHARE = 0.4
_MIN_ANSWERS = 20  # a short maxInputLen leaves so few answers that chance alone could exceed that share
_MAX_NAMED_CLASSES = 10
_NEVER = datetime.max.replace(tzinfo=UTC)


@dataclass(frozen=True)
class _Vote:
    """The answers that most of a class's nodes gave."""

    report: EngineReport
    has_pods: bool
    since: datetime


def without_outvoted(placement: Placement, nodes_with_pods: Collection[str]) -> Placement:
    """Returns the placement with each outvoted engine marked as having failed its verification."""
    reports = [(e, e.report) for engines in placement.classes.values() for e in engines if e.is_ready and e.report]
    answered = [(engine, report) for engine, report in reports if report.answer_hashes]
    if len({report.answer_hashes for _, report in answered}) < 2:
        return placement
    votes = [
        _vote(own, nodes_with_pods)
        for name in placement.classes
        if (own := [pair for pair in answered if pair[0].gpu_class == name])
    ]
    winner = min(votes, key=lambda vote: _rank(vote, votes)).report
    agreeing = [vote.report.gpu_class for vote in votes if _agree(vote.report, winner)]
    failed = {
        (engine.node, engine.gpu_class): _failed(engine, report, winner, agreeing)
        for engine, report in answered
        if report.compared_with == NO_REFERENCE and not _agree(report, winner)
    }
    nodes = {
        name: replace(node, engines=[failed.get((name, engine.gpu_class), engine) for engine in node.engines])
        for name, node in placement.nodes.items()
    }
    return replace(placement, nodes=nodes, outvoted=frozenset(name for name, _ in failed))


def _vote(answered: Sequence[tuple[NodeEngine, EngineReport]], nodes_with_pods: Collection[str]) -> _Vote:
    counts = Counter(report.answer_hashes for _, report in answered)
    usual = max(answered, key=lambda pair: (counts[pair[1].answer_hashes], pair[0].node in nodes_with_pods))[1]
    has_pods = any(engine.node in nodes_with_pods for engine, _ in answered)
    return _Vote(usual, has_pods, min(report.since or _NEVER for _, report in answered))


def _rank(vote: _Vote, votes: Sequence[_Vote]) -> tuple[bool, int, bool, bool, datetime]:
    """Sorts the vote that is likeliest to be right first. In a tie, the class that was verified first wins."""
    report = vote.report
    return (
        report.compared_with == NO_REFERENCE,
        -sum(_agree(report, other.report) for other in votes),
        not continues_counting(report.greedy_answer or ""),
        not vote.has_pods,
        vote.since,
    )


def _differences(one: EngineReport, other: EngineReport) -> list[bool]:
    pairs = zip(*(wrap(report.answer_hashes or "", HASH_DIGITS) for report in (one, other)), strict=False)
    return [first != second for first, second in pairs]


def _agree(one: EngineReport, other: EngineReport) -> bool:
    """Whether two engines' answers are close enough. Rounding flips near ties: about one answer in seven in FP8."""
    differences = _differences(one, other)
    return sum(differences) <= _MAX_DIFFERENT_SHARE * max(len(differences), _MIN_ANSWERS)


def _failed(engine: NodeEngine, report: EngineReport, winner: EngineReport, agreeing: Sequence[str]) -> NodeEngine:
    differences = _differences(report, winner)
    message = (
        f"{engine.gpu_class} answers {sum(differences)} of {len(differences)} prompts differently from"
        f" {', '.join(agreeing[:_MAX_NAMED_CLASSES])}, which rounding does not explain, so it gets no pods"
    )
    if len(agreeing) == 1 and winner.compared_with == NO_REFERENCE:
        message += f". No reference and no other class confirms that {agreeing[0]} is right"
    evidence = [f"{each.gpu_class} goes on counting with {each.greedy_answer!r}" for each in (report, winner)]
    scope = Scope.NODE if engine.gpu_class in agreeing else Scope.CLASS
    problem = Problem.of(Reason.ACCURACY_LOSS, message, Stage.VERIFY, scope).replace(evidence=evidence)
    return replace(engine, report=report.replace(state=EngineState.FAILED, problem=problem))
