"""Fetch a Hugging Face checkpoint from a source that cannot list its files, and check what arrived."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from enginefleet.api.source.fetch import IntendedUse
from enginefleet.api.spec.llm import Checkpoint
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.configuration import check_model_type, describe_config
from enginefleet.engine.llm.checkpoint.errors import unsupported
from enginefleet.engine.llm.checkpoint.families import ENGINE_FAMILIES, component_prefixes, language_prefix
from enginefleet.engine.llm.checkpoint.quantization import is_mixed_precision
from enginefleet.engine.llm.planning.backend import check_intent

Fetch = Callable[[str], Path | None]

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def collect(
    fetch: Fetch, several: Callable[[list[str]], list[Path | None]] | None = None, intent: IntendedUse | None = None
) -> None:
    """`fetch` saves one file and returns its path, or None if the source lacks it.

    Weights come last, and `several` saves their shards at once.
    """
    config = fetch(files.CONFIG)
    if config is None:
        raise Failure(Reason.SOURCE_NOT_FOUND, f"there is no {files.CONFIG}, so this is not a checkpoint's directory")
    directory = config.parent
    model_type = check_model_type(files.read_json(directory, files.CONFIG))
    for part in component_prefixes(model_type):
        for name in [*([files.CONFIG] if part else []), *files.SETTINGS_FILES]:
            fetch(part + name)
    if has_mixed_precision(directory):
        fetch(files.LAYER_QUANTIZATION)
    check_intent(facts := describe(directory, weights=False), intent or IntendedUse())
    for name in files.TOKENIZER_FILES:
        fetch(language_prefix(model_type) + name)
    for name in (*files.CHAT_TEMPLATES, *([] if facts.model_type in ENGINE_FAMILIES else [files.VIDEO_SETTINGS])):
        if fetch(name):
            files.check_content(directory, name)
    check_tokenizer(directory, language_prefix(model_type), fetch)
    for part in component_prefixes(model_type):
        if not fetch(part + files.WEIGHTS):
            fetch(part + files.WEIGHTS_INDEX)
            shards = weight_files(directory, part)
            for shard, path in zip(shards, several(shards) if several else map(fetch, shards), strict=True):
                if not path:
                    raise Failure(Reason.CORRUPT_CHECKPOINT, f"the index lists {shard}, which the source lacks")


def describe(directory: Path, *, weights: bool = True) -> Checkpoint:
    """Without `weights`, only the configuration is read, and the number of parameters is estimated from it."""
    by_layer = read_optional(directory, files.LAYER_QUANTIZATION) if has_mixed_precision(directory) else None
    checkpoint = describe_config(
        partial(files.read_json, directory), read_optional(directory, files.QUANTIZATION), by_layer
    )
    for part in component_prefixes(checkpoint.model_type):
        _check_settings(directory, part)
    if not weights:
        return checkpoint
    for name in (name for name in files.CHAT_TEMPLATES if (directory / name).is_file()):
        files.check_content(directory, name)
    check_tokenizer(directory, language_prefix(checkpoint.model_type), lambda name: (directory / name).is_file())
    names = [name for part in component_prefixes(checkpoint.model_type) for name in weight_files(directory, part)]
    parameters = sum(files.count_parameters(directory, name) for name in names)
    if checkpoint.quantization:  # several weights share one stored value
        return checkpoint.replace(weight_bytes=sum((directory / name).stat().st_size for name in names))
    return checkpoint.replace(parameters=parameters)


def describe_local(path: Path) -> Checkpoint:
    """Any file of a checkpoint stands for its directory. The weights and the tokenizer may be left out together."""
    if path.is_file() and path.name not in files.JSON_FILES and not _is_weights(path):
        # A configuration under another name, to which nothing beside it belongs.
        return describe_config(lambda name: files.read_json(path.parent, path.name if name == files.CONFIG else name))
    directory = path if path.is_dir() else path.parent
    places = {"", *component_prefixes(files.read_json(directory, files.CONFIG).get("model_type"))}
    return describe(directory, weights=any(_is_weights(file) for part in places for file in directory.glob(f"{part}*")))


def _is_weights(path: Path) -> bool:
    return path.suffix in _WEIGHT_SUFFIXES and path.name != "training_args.bin"


def _check_settings(directory: Path, part: str) -> None:
    for name in files.SETTINGS_FILES:
        if (directory / (part + name)).is_file():
            files.read_json(directory, part + name)
    if part and (directory / (name := part + files.QUANTIZATION)).is_file():
        raise unsupported(f"does not serve a checkpoint of which one part is quantized, as {name} shows")


def read_optional(directory: Path, name: str) -> files.Json | None:
    return files.read_json(directory, name) if (directory / name).is_file() else None


def has_mixed_precision(directory: Path) -> bool:
    stated = files.read_json(directory, files.CONFIG).get("quantization_config")
    return is_mixed_precision(read_optional(directory, files.QUANTIZATION) or stated)


def weight_files(directory: Path, part: str) -> list[str]:
    if (directory / (single := part + files.WEIGHTS)).is_file():
        return [single]
    if (directory / (index := part + files.WEIGHTS_INDEX)).is_file():
        return [part + shard for shard in files.shard_names(files.read_json(directory, index), index)]
    raise unsupported(
        f"finds neither {single} nor {index}. Pickled weights (.bin, .pt) can run code, and are not loaded"
    )


def check_tokenizer(directory: Path, part: str, has: Callable[[str], object]) -> None:
    present = [name for name in files.TOKENIZER_FILES if (directory / (part + name)).is_file()]
    for name in present:
        if not name.endswith(".json"):
            files.check_content(directory, part + name)
        elif files.read_json(directory, part + name).get("auto_map") and files.TOKENIZER not in present:
            raise unsupported(f"never runs the auto_map of {part}{name}, and so needs a {files.TOKENIZER} in its place")
    if not any(set(names) <= set(present) for names in files.VOCABULARIES):
        wanted = ", or ".join(" with ".join(part + name for name in names) for names in files.VOCABULARIES)
        if other := next((part + name for name in files.OTHER_VOCABULARIES if has(part + name)), None):
            raise unsupported(f"does not load a tokenizer from {other}: it needs {wanted}")
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"the checkpoint has no tokenizer: it needs {wanted}")
