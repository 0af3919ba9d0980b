"""Verifies a language model on this node. The agent runs it as `python -m enginefleet.engine.llm.verify`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from enginefleet.api.interface import LONGEST_ANSWER, LONGEST_REASON, Interface, Measurements
from enginefleet.api.spec.llm import NO_REFERENCE, Checkpoint
from enginefleet.engine.llm.checkpoint.directory import describe
from enginefleet.engine.llm.planning.backend import choose_backend
from enginefleet.engine.llm.planning.limits import LlmLimits, resolve_limits
from enginefleet.engine.llm.repository import engine_steps
from enginefleet.engine.llm.repository.ensemble import client_interface
from enginefleet.engine.llm.repository.pytorch_backend import CHECKPOINT_FILES, pytorch_repository
from enginefleet.engine.llm.repository.tensorrt_backend import engine_repository
from enginefleet.engine.llm.repository.trtllm_serve import has_chat_template, openai_repository, tokenizer_directory
from enginefleet.engine.llm.verification.answer_checks import check_not_garbage
from enginefleet.engine.llm.verification.comparison import compare_with_reference
from enginefleet.engine.llm.verification.completions import Completions, LlmClient, collect_completions
from enginefleet.engine.llm.verification.first_token import with_curve
from enginefleet.engine.llm.verification.load_check import check_load
from enginefleet.engine.llm.verification.openai_client import OpenAiGenerator
from enginefleet.engine.llm.verification.prompts import choose_prompts
from enginefleet.engine.llm.verification.reference import NoReferenceError
from enginefleet.engine.llm.verification.reference.budget import ReferenceBudget
from enginefleet.engine.llm.verification.tokenizer import Tokenizer, image_tokenizer
from enginefleet.engine.llm.verification.triton_client import TritonGenerator, count_by_preprocessor
from enginefleet.engine.step import run_task
from enginefleet.engine.task import VERIFIED_FILE, Task, VerificationResult
from enginefleet.engine.triton.repository import Repository
from enginefleet.engine.triton.server import TritonError, serve, serve_openai
from enginefleet.serving.command import REPOSITORY_DIRECTORY

_SENTENCE_TOKENS = 40  # a long prompt ends at a chosen word, and so up to this far short of its limit


def verify(task: Task, directory: Path) -> None:
    deadline = time.monotonic() + task.timeout_seconds
    checkpoint, options = describe(task.source), task.revision.engine.llm
    limits = resolve_limits(checkpoint, options)
    engine = task.engine if choose_backend(checkpoint, options, task.revision.runtime) == "tensorrt" else None
    repository, interface, tokenizer_files = _repository(task, checkpoint, limits, engine)
    with image_tokenizer(directory / tokenizer_files) as tokenizer:
        with _served(task, repository, interface, tokenizer, directory) as client:
            short, longest = choose_prompts(limits, client.count)
            measurements = check_load(client.generate, limits, short, longest, steady=task.steady)
            completions = collect_completions(client, limits, short, task.revision.validation.prompts or [])
            measurements = with_curve(measurements, client.generate, limits, short)
        # The server has stopped, so its host memory is free for the reference.
        budget = ReferenceBudget.measure(deadline - time.monotonic(), task.memory_limit_bytes)
        accuracy = check_accuracy(task.source, checkpoint, limits, completions, tokenizer, budget)
    measurements = measurements.replace(**accuracy.model_dump(exclude_none=True, by_alias=False))
    verified = VerificationResult(repository=repository, interface=interface, measurements=measurements)
    (directory / VERIFIED_FILE).write_text(verified.model_dump_json(by_alias=True))


def check_accuracy(
    source: Path,
    checkpoint: Checkpoint,
    limits: LlmLimits,
    completions: Completions,
    tokenizer: Tokenizer,
    budget: ReferenceBudget,
) -> Measurements:
    """Raises `AccuracyLoss` for wrong answers, and otherwise returns what was and was not checked."""
    try:
        longest = compare_with_reference(
            source, checkpoint, [*completions.short, *completions.long, *completions.user], tokenizer, budget
        )
    except NoReferenceError as error:
        print(not_checked := f"The answers were not compared with the checkpoint's own: {error}")
        found = Measurements(compared_with=NO_REFERENCE, not_checked=not_checked[:LONGEST_REASON], real_samples=False)
    else:
        is_complete = longest + _SENTENCE_TOKENS >= limits.max_input_len
        found = Measurements(
            compared_with=f"The original checkpoint in FP32 on the CPU, after prompts of up to {longest} tokens",
            not_checked=None
            if is_complete
            else f"The answers to prompts of {longest + 1} to {limits.max_input_len} tokens",
            real_samples=any(completion.prompt.tokens <= longest for completion in completions.user),
        )
    answers = {completion.prompt.text: completion.text for completion in completions.short}
    check_not_garbage(answers, limits.dtype, matches_reference=found.compared_with != NO_REFERENCE)
    counting = " ".join(completions.short[0].text.split())[:LONGEST_ANSWER]
    return found.replace(greedy_answer=counting or None, answer_hashes=completions.hashes(tokenizer) or None)


def _repository(
    task: Task, checkpoint: Checkpoint, limits: LlmLimits, engine: Path | None
) -> tuple[Repository, Interface, str]:
    """Returns the files to serve, the interface that clients see, and the tokenizer's directory."""
    if task.revision.protocol == "openai":
        interface = Interface(inputs=[], outputs=[], protocol="openai", chat=has_chat_template(task.source))
        tokenizer = tokenizer_directory(task.model, has_engine=engine is not None)
        return openai_repository(task.model, limits, task.source, engine), interface, tokenizer
    interface = client_interface(checkpoint, limits, engine=engine is not None)
    if engine:
        repository = engine_repository(task.model, checkpoint, limits, interface, engine, task.source)
        return repository, interface, f"{REPOSITORY_DIRECTORY}/{engine_steps.TOKENIZER_FILES}"
    repository = pytorch_repository(task.model, limits, interface, task.source)
    return repository, interface, f"{REPOSITORY_DIRECTORY}/{CHECKPOINT_FILES}"


@contextmanager
def _served(
    task: Task, repository: Repository, interface: Interface, tokenizer: Tokenizer, directory: Path
) -> Iterator[LlmClient]:
    """Starts the server as a pod would, and yields a client for it."""

    def count(prompts: Sequence[str]) -> list[int]:
        return [len(tokenizer.encode(prompt)) for prompt in prompts]

    if interface.protocol == "openai":
        with serve_openai(repository, task, directory) as port:
            server = OpenAiGenerator(port, task.model)
            server.check_closed()
            yield LlmClient(server.generate, server.complete, server.chat if interface.chat else server.complete, count)
            if interface.chat:  # a template that cannot be rendered would otherwise first fail on a client
                server.chat("Hello", 1)
        return
    with serve(repository, task, directory) as triton:
        model = TritonGenerator(triton, task.model, interface)
        counting = partial(count_by_preprocessor, triton) if repository.engine_files else count
        yield LlmClient(model.generate, model.complete, model.complete, counting)


if __name__ == "__main__":
    run_task(verify, TritonError)
