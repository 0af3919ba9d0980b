"""Runs the accuracy check without a server, on the answers of any function."""

import time
from pathlib import Path

from e2e.simulation.inside_llm.tokenizer import AutoTokenizer
from enginefleet.api.interface import Measurements
from enginefleet.api.spec.llm import LlmOptions
from enginefleet.engine.llm.checkpoint.directory import describe
from enginefleet.engine.llm.planning.limits import resolve_limits
from enginefleet.engine.llm.verification.completions import Complete, LlmClient, collect_completions
from enginefleet.engine.llm.verification.prompts import choose_prompts
from enginefleet.engine.llm.verification.reference.budget import ReferenceBudget
from enginefleet.engine.llm.verify import check_accuracy


def budget(seconds: float = 3600, memory_bytes: int = 8 << 30, operations_per_second: float = 1e11) -> ReferenceBudget:
    return ReferenceBudget(time.monotonic() + seconds, memory_bytes, operations_per_second)


def checked(
    source: Path, complete: Complete, within: ReferenceBudget | None = None, checks=(), **options
) -> Measurements:
    checkpoint, tokenizer = describe(source), AutoTokenizer(source)
    limits = resolve_limits(checkpoint, LlmOptions(**{"max_input_len": 400, "max_batch_size": 1} | options))
    client = LlmClient(None, complete, complete, lambda texts: [len(tokenizer.encode(text)) for text in texts])
    replies = collect_completions(client, limits, choose_prompts(limits, client.count)[0], checks)
    return check_accuracy(source, checkpoint, limits, replies, tokenizer, within or budget())
