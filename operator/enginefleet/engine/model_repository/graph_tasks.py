"""Splits the task of a repository into one for each ONNX graph, as if that graph were a model of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from enginefleet.api.spec.build import TritonOptions
from enginefleet.engine.model_repository.config.pbtxt import Config
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.model_repository.source.pruning import served_graph
from enginefleet.engine.task import PLANS_DIRECTORY, SUBJECT_FILE, Task


def task_of(graph: ModelGraph, task: Task, scratch: Path) -> Task:
    """Returns the task for one graph, with the options from its config.pbtxt and from `spec.models`."""
    revision, own = task.revision, task.revision.options_of(graph.model.name)
    engine, validation = graph.engine_options(revision.engine, own), graph.validation(revision.validation, own)
    triton = _with_cuda_graphs(revision.triton, graph.model.config, engine.max_batch_size or 0)
    served = served_graph(graph, task.source, scratch)
    return task.replace(
        model=graph.model.name,
        revision=revision.replace(engine=engine, validation=validation, triton=triton),
        source=served.parent,
        samples=task.samples or task.source,
        graph_file=served.name,
        fixed_shapes=graph.fixed_shapes,
        engine=task.engine and task.engine / PLANS_DIRECTORY / task.plan_keys[graph.name],
    )


def _with_cuda_graphs(options: TritonOptions, config: Config, largest_batch: int) -> TritonOptions:
    """Returns options under which the accuracy check tests the CUDA graphs that pods will capture.

    Triton captures one for each preferred batch size.
    """
    if not config.optimization.cuda.graphs:
        return options.replace(cuda_graphs=False)
    preferred = [*config.dynamic_batching.preferred_batch_size, *config.sequence_batching.oldest.preferred_batch_size]
    batcher = options.dynamic_batching.replace(preferred_batch_sizes=[n for n in preferred if n <= largest_batch])
    return options.replace(cuda_graphs=True, dynamic_batching=batcher)


@contextmanager
def working_on(graph: ModelGraph, directory: Path) -> Iterator[Path]:
    """Yields a scratch directory. Meanwhile SUBJECT_FILE names the model, so that even a crash is attributed to it."""
    subject = f"model {graph.model.name!r}" + f", version {graph.version}" * (len(graph.model.versions) > 1)
    (directory / SUBJECT_FILE).write_text(subject, encoding="utf-8")
    print(f"Working on {subject}", flush=True)
    with TemporaryDirectory(dir=directory) as scratch:
        yield Path(scratch)
    (directory / SUBJECT_FILE).unlink()
