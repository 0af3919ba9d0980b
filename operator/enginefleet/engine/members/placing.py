"""The repository that pods mount: engines in the place of graphs, and everything else as it was saved."""

import codecs
from collections.abc import Collection, Mapping, Sequence

from enginefleet.engine.members.config import CONFIG_FILE, Config, config_text, named_files
from enginefleet.engine.members.graphs import Graph
from enginefleet.engine.members.layout import files_of
from enginefleet.engine.members.survey import Survey
from enginefleet.engine.repository import Launch, Repository
from enginefleet.engine.task import PLAN_FILE, PLANS_DIRECTORY

_PYTHON_STUB = "triton_python_backend_stub"
# Triton would cut a stream in the middle of its sequences. The router, which such a model has, moves clients instead.
_NO_AGEING = "--grpc-max-connection-age=0"


def engines(graphs: Sequence[Graph], configs: Mapping[str, Config], plan_keys: Mapping[str, str]) -> Repository:
    """With only the files that a configuration names: Triton would run a backend's library that lay beside a plan."""
    named = [f"{name}/{file}" for name, config in configs.items() for file in named_files(config)]
    return Repository(
        texts={f"{name}/{CONFIG_FILE}": config_text(config) for name, config in configs.items()},
        engine_files={f"{g.name}/{PLAN_FILE}": f"{PLANS_DIRECTORY}/{plan_keys[g.name]}/{PLAN_FILE}" for g in graphs},
        source_files={path: path for path in named},
    )


def carried(found: Survey, compiled: Collection[str], edited: Mapping[str, Config]) -> Repository:
    """`edited` take the place of the configurations that were saved."""
    paths = [file for file in files_of(found.root) if "/" not in file]
    texts = {f"{name}/{CONFIG_FILE}": config_text(config) for name, config in edited.items()}
    for model in found.models:
        paths += [f"{model.name}/{file}" for file in model.files if model.name not in compiled or _is_loose(file)]
        if model.name in compiled:
            continue
        # Triton needs a directory for each version, even of an ensemble.
        texts |= {
            f"{model.name}/{v}/.keep": "" for v in model.versions if not any(f.startswith(f"{v}/") for f in model.files)
        }
        config = found.root / model.name / CONFIG_FILE
        if config.is_file() and config.read_bytes().startswith(codecs.BOM_UTF8):  # which Triton cannot read
            texts.setdefault(f"{model.name}/{CONFIG_FILE}", config_text(model.config))
    return Repository(
        texts=texts,
        source_files={path: path for path in paths if path not in texts},
        executables=[path for path in paths if path.endswith(f"/{_PYTHON_STUB}")],
    )


def together(ours: Repository, theirs: Repository, *, is_stateful: bool) -> Repository:
    return Repository(
        texts=theirs.texts | ours.texts,
        engine_files=ours.engine_files,
        source_files=theirs.source_files | ours.source_files,
        executables=theirs.executables,
        launch=Launch(tenant_models=True, arguments=[_NO_AGEING] * is_stateful),
    )


def _is_loose(file: str) -> bool:
    """Beside an engine, for Python models to read. A library there could take the place of the backend that passed."""
    return file != CONFIG_FILE and not file.partition("/")[0].isdecimal() and not file.endswith(".so")
