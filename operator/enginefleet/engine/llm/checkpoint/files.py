"""Names the files of a Hugging Face checkpoint, and reads them with checks for damage."""

import json
import math
from pathlib import Path, PurePosixPath
from typing import Any

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.checkpoint.errors import unsupported

Json = dict[str, Any]

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
GENERATION_SETTINGS, VIDEO_SETTINGS = "generation_config.json", "video_preprocessor_config.json"
# Any one of these sets of files is enough for a tokenizer.
VOCABULARIES = ((TOKENIZER,), ("tokenizer.model",), ("vocab.json", "merges.txt"))
TOKENIZER_FILES = (
    *(name for names in VOCABULARIES for name in names),
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
)
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
QUANTIZATION = "hf_quant_config.json"  # NVIDIA's Model Optimizer may write its settings only here
LAYER_QUANTIZATION = "quant_cfg.json"  # Model Optimizer's settings for each layer, in mixed precision
UNSUPPORTED_VOCABULARIES = ("tekken.json", "tiktoken.model", "spiece.model", "vocab.txt")
SETTINGS_FILES = (GENERATION_SETTINGS, "preprocessor_config.json", "processor_config.json", QUANTIZATION)
JSON_FILES = (CONFIG, WEIGHTS_INDEX, LAYER_QUANTIZATION, *SETTINGS_FILES, *TOKENIZER_FILES)

_MAX_JSON_BYTES = 100 << 20  # also the limit of a safetensors header


def check_content(directory: Path, name: str) -> Path:
    """Returns the file's path, or refuses it if it is missing, empty, a git-LFS pointer or a web page."""
    path = directory / name
    if not path.is_file():
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"the checkpoint has no {name}")
    with path.open("rb") as file:
        start = file.read(256).decode("utf-8-sig", errors="replace").lstrip().lower()
    if start.startswith("version https://git-lfs"):
        raise Failure(Reason.GIT_LFS_POINTER, f"{name} is a git-LFS pointer of {path.stat().st_size} bytes")
    if start.startswith(("<!doctype", "<html", "<head", "<?xml", "<!--")):
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} is an HTML or XML page, such as a login or error page")
    if not start:
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} is empty")
    return path


def read_json(directory: Path, name: str) -> Json:
    path = check_content(directory, name)
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise Failure(Reason.MODEL_TOO_LARGE, f"{name} has {path.stat().st_size} bytes; the limit is 100 MiB")
    return _parse(path.read_bytes(), name)


def shard_names(index: Json, name: str) -> list[str]:
    """Returns the weight files that a safetensors index lists, or refuses any that is not beside the index."""
    weight_map = index.get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(s, str) for s in weight_map.values())):
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} has no weight_map from tensors to files")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts or not shard.isprintable() or "\\" in shard:
            raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} lists {shard!r}, which is not a file beside it")
        if PurePosixPath(shard).name != shard or not shard.endswith(".safetensors"):
            raise unsupported(f"loads only safetensors files that lie beside their index, and {name} lists {shard!r}")
    return shards


def read_header(directory: Path, name: str) -> tuple[Json, int]:
    """Returns the tensors that a safetensors file describes, and the offset at which their data starts."""
    path = check_content(directory, name)
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(size - 8, _MAX_JSON_BYTES):
            raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} ({size} bytes) is cut short or is not safetensors")
        header = _parse(file.read(header_bytes), f"the header of {name}")
    header.pop("__metadata__", None)
    return header, 8 + header_bytes


def count_parameters(directory: Path, name: str) -> int:
    """Counts the values in a safetensors file from its header, and refuses a file that is truncated."""
    (header, start), size = read_header(directory, name), (directory / name).stat().st_size
    try:
        needed = start + max(int(tensor["data_offsets"][1]) for tensor in header.values())
        parameters = sum(math.prod(map(int, tensor["shape"])) for tensor in header.values())
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"the header of {name} does not describe tensors") from error
    if size < needed:
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} is cut short: it has {size} of {needed} bytes")
    if not 0 <= parameters <= 8 * size:
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} has {size} bytes, but claims {parameters} parameters")
    return parameters


def list_files(directory: Path) -> list[str]:
    """Returns the sorted relative paths of all files under the directory."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def _parse(text: bytes, name: str) -> Json:
    try:
        parsed = json.loads(text)  # accepts a byte-order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} is not valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} is not a JSON object")
    return parsed
