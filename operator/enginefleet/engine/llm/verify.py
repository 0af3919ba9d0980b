"""The verification child of a language model: `python -m enginefleet.engine.llm.verify`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from enginefleet.api.llm import Checkpoint
from enginefleet.api.network import LONGEST_ANSWER, Interface, Measurements
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.child import run_task
from enginefleet.engine.llm.answers import ANSWER_TOKENS, check_prompts, check_sense
from enginefleet.engine.llm.backend import choose_backend
from enginefleet.engine.llm.client import Generator, count_by_preprocessor, count_by_tokenizer
from enginefleet.engine.llm.engine_repository import engine_repository
from enginefleet.engine.llm.ensemble import client_interface
from enginefleet.engine.llm.limits import Limits, resolve_limits
from enginefleet.engine.llm.llmapi_repository import CHECKPOINT_FILES, llmapi_repository
from enginefleet.engine.llm.openai_client import OpenAiGenerator
from enginefleet.engine.llm.openai_repository import has_chat_template, openai_repository, tokenizer_directory
from enginefleet.engine.llm.prompts import STORY, choose_prompts, image_marks
from enginefleet.engine.llm.trials import run_trials
from enginefleet.engine.task import VERIFIED_FILE, Task, Verified
from enginefleet.engine.triton_server import TritonError, running, serve
from enginefleet.serving.command import REPOSITORY_DIRECTORY

Count = Callable[[Sequence[str]], list[int]]
Complete = Callable[[str, int], str]


def verify(task: Task, directory: Path) -> None:
    checkpoint, options = task.revision.checkpoint, task.revision.engine.llm
    assert checkpoint is not None
    limits = resolve_limits(checkpoint, options)
    engine = task.engine if choose_backend(checkpoint, options, task.revision.runtime) == "tensorrt" else None
    if task.revision.protocol == "openai":
        verified = _through_openai(task, limits, engine, directory)
    else:
        verified = _through_triton(task, checkpoint, limits, engine, directory)
    (directory / VERIFIED_FILE).write_text(verified.model_dump_json(by_alias=True))


def _through_triton(
    task: Task, checkpoint: Checkpoint, limits: Limits, engine: Path | None, directory: Path
) -> Verified:
    interface = client_interface(checkpoint, limits, engine=engine is not None)
    if engine:
        repository = engine_repository(task.model, checkpoint, limits, interface, engine, task.source)
    else:
        repository = llmapi_repository(task.model, limits, interface, task.source)
    with serve(repository, task, directory) as client:
        count = partial(count_by_tokenizer, directory / REPOSITORY_DIRECTORY / CHECKPOINT_FILES)
        generator = Generator(client, task.model, interface)
        counting = partial(count_by_preprocessor, client) if engine else count
        measurements = _examine(task, limits, generator, generator.complete, counting)
    return Verified(repository=repository, interface=interface, measurements=measurements)


def _through_openai(task: Task, limits: Limits, engine: Path | None, directory: Path) -> Verified:
    repository, chats = openai_repository(task.model, limits, task.source, engine), has_chat_template(task.source)
    count = partial(count_by_tokenizer, directory / tokenizer_directory(task.model, has_engine=engine is not None))
    with running(repository, task, directory) as port:
        generator = OpenAiGenerator(port, task.model)
        measurements = _examine(task, limits, generator, generator.chat if chats else generator.complete, count)
        if chats:  # a template that cannot be rendered would otherwise first fail on a client
            generator.chat("Hello", 1)
    interface = Interface(inputs=[], outputs=[], protocol="openai", chat=chats)
    return Verified(repository=repository, interface=interface, measurements=measurements)


def _examine(
    task: Task, limits: Limits, model: Generator | OpenAiGenerator, ask: Complete, count: Count
) -> Measurements:
    short, longest = choose_prompts(limits, count)
    measurements = run_trials(model.generate, limits, short, longest, steady=task.steady)
    checks, story = task.revision.validation.prompts or [], image_marks(limits) + STORY
    texts = [story, *(check.prompt for check in checks)]
    lengths = dict(zip(texts, count(texts), strict=True)) | {short.text: short.tokens}
    for index, check in enumerate(checks):
        if (length := lengths[check.prompt]) > limits.max_input_len:
            message = f"validation.prompts[{index}] has {length} tokens, but maxInputLen is {limits.max_input_len}"
            raise Failure(Reason.TOKEN_LIMIT_EXCEEDED, message)

    def greedy(complete: Complete, prompt: str) -> str:
        return complete(prompt, min(ANSWER_TOKENS, limits.max_seq_len - lengths[prompt]))

    fitting = [prompt for prompt in (short.text, story) if lengths[prompt] <= limits.max_input_len]
    answers = {prompt: greedy(model.complete, prompt) for prompt in fitting}
    check_sense(answers, limits.dtype)
    check_prompts(partial(greedy, ask), checks)
    return measurements.replace(greedy_answer=" ".join(answers[short.text].split())[:LONGEST_ANSWER] or None)


if __name__ == "__main__":
    run_task(verify, TritonError)
