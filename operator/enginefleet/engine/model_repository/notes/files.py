"""Warns of each file of a repository that a pod lacks, or uses differently than the user's own Triton may have."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from enginefleet.engine.model_repository.report import Note
from enginefleet.engine.model_repository.source.contents import RepositoryContents
from enginefleet.engine.model_repository.source.ignored_files import is_repository_file
from enginefleet.engine.model_repository.source.layout import PLAN_SUFFIXES, ModelDirectory, version_of
from enginefleet.engine.triton.config import CONFIG_FILE
from enginefleet.engine.triton.repository import Repository
from enginefleet.transfer.listing import walk

_PLACEHOLDERS = (".gitkeep", ".keep", ".gitignore", ".gitattributes")
_OTHER_CONFIGS = f"the pod's Triton reads only {CONFIG_FILE} (it has no --model-config-name): copy the wanted one there"


def file_notes(
    contents: RepositoryContents, compiled: Collection[str], pod: Repository
) -> Iterator[tuple[str | None, Note]]:
    """Yields each warning with its model's name. Ignored files, and those that an engine replaces, get none."""
    models = {model.name: model for model in contents.models}
    replaced = {f"{name}/{CONFIG_FILE}" for name in compiled}
    replaced.update(file for graph in contents.graphs for file in (graph.file, *graph.weights))
    kept = {*pod.texts, *pod.source_files.values(), *replaced}
    for path in sorted(name for name, _ in walk(contents.root) if not name.endswith(("/", *_PLACEHOLDERS))):
        name, _, file = path.partition("/")
        if not (model := models.get(name)):
            if file and is_repository_file(path):
                yield None, Note(f"{name}/", "this is left out, since a pod gets no directory that holds no model")
        elif not is_repository_file(path):
            if is_repository_file(path.replace(".cache/", "cache/")):  # where a model may keep what it has downloaded
                yield name, Note(f"{file.partition('.cache/')[0]}.cache/", "a directory of this name is not fetched")
        elif file.startswith("configs/") and file.endswith(".pbtxt"):
            yield name, Note(file, _OTHER_CONFIGS)
        elif path not in kept:
            yield name, _left_out(model, file)
        elif path not in pod.executables and _is_program(contents.root / path):
            yield name, Note(file, "in the pod, only the files in a bin/ directory are executable")


def _left_out(model: ModelDirectory, file: str) -> Note:
    if (version := version_of(file)) not in model.versions and (first := file.partition("/")[0]).isdecimal():
        why = (
            "Triton does not read this name as a version"
            if version is None
            else "version_policy does not serve this version"
        )
        return Note(f"{first}/", f"{why}, so it is left out")
    if file.endswith(PLAN_SUFFIXES) or file == f"{version}/{model.config.default_model_filename}":
        how = "Set `precision` and `profiles` in spec.models as the plan had them"
        return Note(file, f"a plan fits one kind of GPU, so the ONNX file takes its place. {how}")
    if file.endswith(".so"):
        return Note(file, "this is left out, since an engine is served with the runtime's own libraries only")
    return Note(file, "an engine's version directory holds only its plan: move up what another model reads")


def _is_program(path: Path) -> bool:
    """Whether the file is an executable. Its first bytes count too, since some file systems mark every file as one."""
    if path.suffix == ".py" or ".so" in path.suffixes or not os.access(path, os.X_OK):
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))
