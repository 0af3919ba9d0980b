"""Lists what a revision's answers depend on: its networks, which can be run, and its other files, which cannot."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from enginefleet.engine.model_repository.config.pbtxt import Config, copy_of
from enginefleet.engine.model_repository.graph_tasks import task_of
from enginefleet.engine.model_repository.source.contents import RepositoryContents, read_repository
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.model_repository.source.layout import PLAN_SUFFIXES, files_of
from enginefleet.engine.task import Task
from enginefleet.engine.triton.config import CONFIG_FILE
from enginefleet.transfer.tree import file_digest

_NO_EFFECT_ON_ANSWERS = (
    *("instance_group", "dynamic_batching", "max_batch_size", "model_warmup"),
    *("response_cache", "metric_tags", "model_metrics"),
)


@dataclass(frozen=True)
class ServedNetwork:
    """One version of one ONNX model."""

    key: str | None
    """In a repository, a hash that two networks share only if they answer alike."""
    task: Callable[[Path], Task]
    """Takes a scratch directory, and returns the task of this network alone."""


@dataclass(frozen=True)
class RevisionContents:
    networks: Mapping[str, Mapping[int, ServedNetwork]]
    """The networks, by model and version."""
    other_files: Mapping[str, str]
    """A digest of each other file that may shape an answer, by path."""


def contents_of(task: Task) -> RevisionContents:
    if not task.revision.members:
        return RevisionContents({task.model: {1: ServedNetwork(None, lambda _: task)}}, {})
    contents = read_repository(task.source)
    networks: dict[str, dict[int, ServedNetwork]] = {}
    for graph in contents.graphs:
        key = task.plan_keys.get(graph.name) or graph.digest(task.source)
        networks.setdefault(graph.model.name, {})[graph.version] = ServedNetwork(key, partial(_task_of, graph, task))
    return RevisionContents(networks, dict(_other_files(contents)))


def _task_of(graph: ModelGraph, task: Task, scratch: Path) -> Task:
    if graph.name in task.plan_keys:
        return task_of(graph, task, scratch)
    # Pods serve it unchanged on ONNX Runtime, so it has no engine and keeps its own precision.
    own = task_of(graph, task.replace(engine=None), scratch)
    return own.replace(revision=own.revision.replace(engine=own.revision.engine.replace(precision=None, keep_fp32=[])))


def _other_files(contents: RepositoryContents) -> Iterator[tuple[str, str]]:
    paths = [file for file in files_of(contents.root) if "/" not in file]
    weights = {path for graph in contents.graphs for path in (graph.file, *graph.weights)}
    for model in contents.models:
        own = (file for file in model.files if file != CONFIG_FILE)
        paths += [f"{model.name}/{file}" for file in own if not (model.was_plan and file.endswith(PLAN_SUFFIXES))]
        if not model.graphs:
            yield f"{model.name}/{CONFIG_FILE}", _config_digest(model.config)
    for path in paths:
        if path not in weights and not path.lower().endswith(".md") and (contents.root / path).stat().st_size:
            yield path, file_digest(contents.root / path)


def _config_digest(config: Config) -> str:
    essence = copy_of(config)
    for field in _NO_EFFECT_ON_ANSWERS:
        essence.ClearField(field)
    return hashlib.sha256(essence.SerializeToString(deterministic=True)).hexdigest()
