"""Fetches a Hugging Face checkpoint file by file, so that the source need not be able to list a directory."""

from collections.abc import Callable
from pathlib import Path

from enginefleet.api.source.fetch import IntendedUse
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.configuration import check_model_type
from enginefleet.engine.llm.checkpoint.directory import check_tokenizer, describe, has_mixed_precision, weight_files
from enginefleet.engine.llm.checkpoint.families import ENGINE_FAMILIES, component_prefixes, language_prefix
from enginefleet.engine.llm.planning.backend import check_intent

FetchFile = Callable[[str], Path | None]
"""Saves the named file and returns its path, or None if the source lacks it."""
FetchFiles = Callable[[list[str]], list[Path | None]]
"""Saves several files in parallel, and returns the path of each, or None for one that the source lacks."""


def fetch_checkpoint(
    fetch: FetchFile, fetch_several: FetchFiles | None = None, intent: IntendedUse | None = None
) -> None:
    """Fetches the files that serving needs. The weights come last, so that most refusals cost no large download."""
    config = fetch(files.CONFIG)
    if config is None:
        raise Failure(Reason.SOURCE_NOT_FOUND, f"there is no {files.CONFIG}, so this is not a checkpoint's directory")
    directory = config.parent
    model_type = check_model_type(files.read_json(directory, files.CONFIG))
    for prefix in component_prefixes(model_type):
        for name in [*([files.CONFIG] if prefix else []), *files.SETTINGS_FILES]:
            fetch(prefix + name)
    if has_mixed_precision(directory):
        fetch(files.LAYER_QUANTIZATION)
    check_intent(checkpoint := describe(directory, weights=False), intent or IntendedUse())
    for name in files.TOKENIZER_FILES:
        fetch(language_prefix(model_type) + name)
    for name in (*files.CHAT_TEMPLATES, *([] if checkpoint.model_type in ENGINE_FAMILIES else [files.VIDEO_SETTINGS])):
        if fetch(name):
            files.check_content(directory, name)
    check_tokenizer(directory, language_prefix(model_type), fetch)
    for prefix in component_prefixes(model_type):
        if not fetch(prefix + files.WEIGHTS):
            fetch(prefix + files.WEIGHTS_INDEX)
            shards = weight_files(directory, prefix)
            for shard, path in zip(shards, fetch_several(shards) if fetch_several else map(fetch, shards), strict=True):
                if not path:
                    raise Failure(Reason.CORRUPT_CHECKPOINT, f"the index lists {shard}, which the source lacks")
