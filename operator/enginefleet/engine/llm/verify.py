"""The verification child of a language model: `python -m enginefleet.engine.llm.verify`."""

from functools import partial
from pathlib import Path

from enginefleet.engine.child import run_task
from enginefleet.engine.llm.client import Generator, count_by_preprocessor, count_by_tokenizer
from enginefleet.engine.llm.engine_repository import engine_repository
from enginefleet.engine.llm.ensemble import client_interface
from enginefleet.engine.llm.limits import builds_engines, resolve_limits
from enginefleet.engine.llm.llmapi_repository import CHECKPOINT_FILES, llmapi_repository
from enginefleet.engine.llm.prompts import choose_prompts
from enginefleet.engine.llm.trials import run_trials
from enginefleet.engine.task import VERIFIED_FILE, Task, Verified
from enginefleet.engine.triton_server import TritonError, serve
from enginefleet.serving.command import REPOSITORY_DIRECTORY


def verify(task: Task, directory: Path) -> None:
    checkpoint = task.revision.checkpoint
    assert checkpoint is not None
    assert task.engine is not None
    limits = resolve_limits(checkpoint, task.revision.engine.llm)
    has_engine = builds_engines(task.revision.runtime)
    interface = client_interface(checkpoint, limits, engine=has_engine)
    if has_engine:
        repository = engine_repository(task.model, checkpoint, limits, interface, task.engine, task.source)
    else:
        repository = llmapi_repository(task.model, limits, interface, task.source)

    with serve(repository, task, directory) as client:
        if has_engine:
            count = partial(count_by_preprocessor, client)
        else:
            count = partial(count_by_tokenizer, directory / REPOSITORY_DIRECTORY / CHECKPOINT_FILES)
        generator = Generator(client, task.model, interface)
        measurements = run_trials(generator.generate, limits, *choose_prompts(limits, count), steady=task.steady)

    verified = Verified(repository=repository, interface=interface, measurements=measurements)
    (directory / VERIFIED_FILE).write_text(verified.model_dump_json(by_alias=True))


if __name__ == "__main__":
    run_task(verify, TritonError)
