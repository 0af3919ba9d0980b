"""Fetch a Hugging Face checkpoint from a source that cannot list its files, and check what arrived."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from enginefleet.api.fetch import Intent
from enginefleet.api.llm import Checkpoint
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm import files
from enginefleet.engine.llm.backend import check_intent
from enginefleet.engine.llm.configuration import check_kind, read_facts
from enginefleet.engine.llm.families import FAMILIES, language_part, parts
from enginefleet.engine.llm.quantisation import MODEL_OPTIMIZER

Fetch = Callable[[str], Path | None]


def collect(
    fetch: Fetch, several: Callable[[list[str]], list[Path | None]] | None = None, intent: Intent | None = None
) -> None:
    """`fetch` saves one file and returns its path, or None if the source lacks it.

    Weights come last, and `several` saves their shards at once.
    """
    config = fetch(files.CONFIG)
    if config is None:
        raise Failure(Reason.SOURCE_NOT_FOUND, f"there is no {files.CONFIG}, so this is not a checkpoint's directory")
    directory = config.parent
    model_type = check_kind(files.read_json(directory, files.CONFIG))
    for part in parts(model_type):
        for name in [*([files.CONFIG] if part else []), *files.SETTINGS]:
            fetch(part + name)
    check_intent(facts := describe(directory, weights=False), intent or Intent())
    _check_exported(directory)
    for name in files.TOKENIZER_FILES:
        fetch(language_part(model_type) + name)
    for name in (*files.CHAT_TEMPLATES, *([] if facts.model_type in FAMILIES else [files.VIDEO_SETTINGS])):
        if fetch(name):
            files.check_content(directory, name)
    _check_tokenizer(directory, language_part(model_type))
    for part in parts(model_type):
        if not fetch(part + files.WEIGHTS):
            fetch(part + files.WEIGHTS_INDEX)
            shards = weight_files(directory, part)
            for shard, path in zip(shards, several(shards) if several else map(fetch, shards), strict=True):
                if not path:
                    raise Failure(Reason.CORRUPT_CHECKPOINT, f"the index lists {shard}, which the source lacks")


def describe(directory: Path, *, weights: bool = True) -> Checkpoint:
    """Without `weights`, only the configuration is read, and the number of parameters is estimated from it."""
    checkpoint = read_facts(partial(files.read_json, directory), _exported(directory))
    for part in parts(checkpoint.model_type):
        _check_settings(directory, part)
    if not weights:
        return checkpoint
    _check_tokenizer(directory, language_part(checkpoint.model_type))
    names = [name for part in parts(checkpoint.model_type) for name in weight_files(directory, part)]
    parameters = sum(files.count_parameters(directory, name) for name in names)
    if checkpoint.quantization:  # several weights share one stored value
        return checkpoint.replace(weight_bytes=sum((directory / name).stat().st_size for name in names))
    return checkpoint.replace(parameters=parameters)


def describe_configuration(path: Path) -> Checkpoint:
    """From a copy of config.json, under any name and whatever lies beside it."""
    return read_facts(lambda name: files.read_json(path.parent, path.name if name == files.CONFIG else name))


def _check_settings(directory: Path, part: str) -> None:
    for name in files.SETTINGS:
        if (directory / (part + name)).is_file():
            files.read_json(directory, part + name)
    if part and (directory / (name := part + files.QUANTISATION)).is_file():
        raise Failure(Reason.UNSUPPORTED_MODEL, f"a part of the checkpoint is quantised, as {name} shows")


def _exported(directory: Path) -> files.Json | None:
    return files.read_json(directory, files.QUANTISATION) if (directory / files.QUANTISATION).is_file() else None


def _check_exported(directory: Path) -> None:
    stated = files.read_json(directory, files.CONFIG).get("quantization_config") or {}
    if stated.get("quant_method") == MODEL_OPTIMIZER and not _exported(directory):
        message = f"the checkpoint has no {files.QUANTISATION}, from which TensorRT-LLM reads its quantisation"
        raise Failure(Reason.CORRUPT_CHECKPOINT, message)


def weight_files(directory: Path, part: str) -> list[str]:
    if (directory / (single := part + files.WEIGHTS)).is_file():
        return [single]
    if (directory / (index := part + files.WEIGHTS_INDEX)).is_file():
        return [part + shard for shard in files.shard_names(files.read_json(directory, index), index)]
    message = f"there is neither {single} nor {index}. Pickled weights (.bin, .pt) can run code, and are not loaded"
    raise Failure(Reason.UNSUPPORTED_MODEL, message)


def _check_tokenizer(directory: Path, part: str) -> None:
    present = [name for name in files.TOKENIZER_FILES if (directory / (part + name)).is_file()]
    if not any(set(names) <= set(present) for names in files.VOCABULARIES):
        wanted = ", or ".join(" with ".join(part + name for name in names) for names in files.VOCABULARIES)
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"the checkpoint has no tokenizer: it needs {wanted}")
    for name in present:
        if not name.endswith(".json"):
            files.check_content(directory, part + name)
        elif files.read_json(directory, part + name).get("auto_map") and files.TOKENIZER not in present:
            message = f"{part}{name} has an auto_map, and without a {files.TOKENIZER} only that code could tokenise"
            raise Failure(Reason.UNSUPPORTED_MODEL, message)
