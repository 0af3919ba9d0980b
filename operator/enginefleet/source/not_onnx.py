"""Looks for a Hugging Face checkpoint where a source has no ONNX file, so that the failure can say how to export it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.export_advice import CONFIG, LARGEST_CONFIG_BYTES, advice_from, not_onnx, other_format
from enginefleet.engine.task import MODEL_FILE
from enginefleet.source.base import FetchContext, sibling_path
from enginefleet.source.downloader import Downloader

_NO_GRAPH = (Reason.SOURCE_NOT_FOUND, Reason.CORRUPT_ONNX, Reason.MODEL_TOO_LARGE)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")


def explain_not_onnx(failure: Failure, context: FetchContext, directory: Path) -> Failure:
    """Returns a more helpful failure if the ONNX source turns out to be a checkpoint, or else the same failure."""
    uri, file = context.request.uri, directory / MODEL_FILE
    if failure.reason not in _NO_GRAPH:
        return failure
    if file.is_file():
        kind = other_format(file)
        return not_onnx(f"the file is {kind}, not ONNX", _advice(context, uri, directory)) if kind else failure
    if failure.reason is Reason.MODEL_TOO_LARGE:  # refused for its size, so only its name is known
        advice = uri.endswith(_WEIGHTS) and _advice(context, uri, directory)
        return not_onnx("the file holds a checkpoint's weights, not ONNX", advice) if advice else failure
    if not uri.startswith("http"):  # a web server cannot say that no ONNX file is there
        for place in _directories(uri):
            if (advice := _advice(context, place, directory)) and not _may_hold_onnx(context, place, directory):
                return not_onnx(f"{place} holds no ONNX file", advice)
    return failure


def _directories(uri: str) -> Iterator[str]:
    """Yields the directories that may hold the checkpoint that the user meant."""
    is_file = uri.endswith(".onnx")
    yield sibling_path(uri, "") if is_file else f"{uri.rstrip('/')}/"
    if is_file and uri.rpartition("/")[0].endswith("/onnx"):  # where the hub's repositories keep an export
        yield sibling_path(uri, "").removesuffix("onnx/")


def _advice(context: FetchContext, uri: str, directory: Path) -> str | None:
    path, mark, query = uri.partition("?") if uri.startswith("http") else (uri, "", "")
    on_hub = re.fullmatch(r"hf://([^/@:]+/[^/@:]+)/[^/]*", uri)
    with suppress(Failure):
        downloader = _downloader(context, sibling_path(path, CONFIG) + mark + query, directory)
        config = downloader.entry(CONFIG, LARGEST_CONFIG_BYTES, "the limit for a configuration")
        return advice_from(config, on_hub[1] if on_hub else "DIRECTORY")
    return None


def _may_hold_onnx(context: FetchContext, uri: str, directory: Path) -> bool:
    with suppress(Failure):
        return any(name.endswith(".onnx") for name in _downloader(context, uri, directory).listing())
    return True


def _downloader(context: FetchContext, uri: str, directory: Path) -> Downloader:
    return Downloader(replace(context, request=context.request.replace(uri=uri, version=None)), directory)
