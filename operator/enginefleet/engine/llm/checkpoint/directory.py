"""Describes a checkpoint that is on disk, and checks that its files are complete."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from enginefleet.api.spec.llm import Checkpoint
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.configuration import describe_config
from enginefleet.engine.llm.checkpoint.errors import unsupported
from enginefleet.engine.llm.checkpoint.families import component_prefixes, language_prefix
from enginefleet.engine.llm.checkpoint.quantization import is_mixed_precision

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def describe(directory: Path, *, weights: bool = True) -> Checkpoint:
    """Describes a checkpoint. With `weights=False`, its parameters are estimated from the configuration alone."""
    by_layer = _read_optional(directory, files.LAYER_QUANTIZATION) if has_mixed_precision(directory) else None
    checkpoint = describe_config(
        partial(files.read_json, directory), _read_optional(directory, files.QUANTIZATION), by_layer
    )
    for prefix in component_prefixes(checkpoint.model_type):
        _check_settings(directory, prefix)
    if not weights:
        return checkpoint
    for name in (name for name in files.CHAT_TEMPLATES if (directory / name).is_file()):
        files.check_content(directory, name)
    check_tokenizer(directory, language_prefix(checkpoint.model_type), lambda name: (directory / name).is_file())
    names = [name for prefix in component_prefixes(checkpoint.model_type) for name in weight_files(directory, prefix)]
    parameters = sum(files.count_parameters(directory, name) for name in names)
    if checkpoint.quantization:  # several weights may be packed into one stored value
        return checkpoint.replace(weight_bytes=sum((directory / name).stat().st_size for name in names))
    return checkpoint.replace(parameters=parameters)


def describe_local(path: Path) -> Checkpoint:
    """Describes a checkpoint for `enginefleet validate`, given its directory or any file in it.

    If there are no weights, the tokenizer may be missing too.
    """
    if path.is_file() and path.name not in files.JSON_FILES and not _is_weights(path):
        # This is a configuration under another name, so the files beside it are unrelated.
        return describe_config(lambda name: files.read_json(path.parent, path.name if name == files.CONFIG else name))
    directory = path if path.is_dir() else path.parent
    prefixes = {"", *component_prefixes(files.read_json(directory, files.CONFIG).get("model_type"))}
    return describe(
        directory, weights=any(_is_weights(file) for prefix in prefixes for file in directory.glob(f"{prefix}*"))
    )


def _is_weights(path: Path) -> bool:
    return path.suffix in _WEIGHT_SUFFIXES and path.name != "training_args.bin"


def _check_settings(directory: Path, prefix: str) -> None:
    for name in files.SETTINGS_FILES:
        if (directory / (prefix + name)).is_file():
            files.read_json(directory, prefix + name)
    if prefix and (directory / (name := prefix + files.QUANTIZATION)).is_file():
        raise unsupported(f"does not serve a checkpoint of which one part is quantized, as {name} shows")


def _read_optional(directory: Path, name: str) -> files.Json | None:
    return files.read_json(directory, name) if (directory / name).is_file() else None


def has_mixed_precision(directory: Path) -> bool:
    stated = files.read_json(directory, files.CONFIG).get("quantization_config")
    return is_mixed_precision(_read_optional(directory, files.QUANTIZATION) or stated)


def weight_files(directory: Path, prefix: str) -> list[str]:
    """Returns the safetensors files of the component with this path prefix."""
    if (directory / (single := prefix + files.WEIGHTS)).is_file():
        return [single]
    if (directory / (index := prefix + files.WEIGHTS_INDEX)).is_file():
        return [prefix + shard for shard in files.shard_names(files.read_json(directory, index), index)]
    raise unsupported(
        f"finds neither {single} nor {index}. Pickled weights (.bin, .pt) can run code, and are not loaded"
    )


def check_tokenizer(directory: Path, prefix: str, has: Callable[[str], object]) -> None:
    """Refuses a tokenizer that is missing, damaged or in an unsupported format.

    `has` says whether the source has a file, so that the error can name an unsupported one.
    """
    present = [name for name in files.TOKENIZER_FILES if (directory / (prefix + name)).is_file()]
    for name in present:
        if not name.endswith(".json"):
            files.check_content(directory, prefix + name)
        elif files.read_json(directory, prefix + name).get("auto_map") and files.TOKENIZER not in present:
            raise unsupported(
                f"never runs the auto_map of {prefix}{name}, and so needs a {files.TOKENIZER} in its place"
            )
    if not any(set(names) <= set(present) for names in files.VOCABULARIES):
        wanted = ", or ".join(" with ".join(prefix + name for name in names) for names in files.VOCABULARIES)
        if other := next((prefix + name for name in files.UNSUPPORTED_VOCABULARIES if has(prefix + name)), None):
            raise unsupported(f"does not load a tokenizer from {other}: it needs {wanted}")
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"the checkpoint has no tokenizer: it needs {wanted}")
