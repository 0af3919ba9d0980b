"""A checkpoint's configuration is read, and its files are fetched only if they are complete and supported."""

import codecs
import json
import shutil
from pathlib import Path

import pytest

from e2e.models.checkpoints import TINY_LLAMA, tiny_llama, tiny_vila, write_weights
from enginefleet.diagnosis import Reason
from enginefleet.engine.llm.checkpoint.directory import describe
from enginefleet.engine.llm.checkpoint.files import list_files
from enginefleet.engine.llm.fetch import fetch_checkpoint
from tests.unit.engine.llm.configs import CLIP, GPT2, LLAMA_8B, LLAVA, SMOLLM, VILA, described, refusal, write_json

CORRUPT, UNSUPPORTED = Reason.CORRUPT_CHECKPOINT, Reason.UNSUPPORTED_MODEL
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"


class Source:
    def __init__(self, root: Path) -> None:
        self.directory, self.copy = root / "source", root / "copy"
        self.asked: list[str] = []

    def __truediv__(self, name: str) -> Path:
        return self.directory / name

    def fetch(self, name: str) -> Path | None:
        self.asked.append(name)
        if not (self / name).is_file():
            return None
        (self.copy / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(self / name, self.copy / name)

    def collected(self):
        fetch_checkpoint(self.fetch)
        return describe(self.copy)

    def shard(self, *names: str) -> None:
        (self / "model.safetensors").unlink()
        write_json(self / "model.safetensors.index.json", {"weight_map": dict(enumerate(names))})


@pytest.fixture
def source(tmp_path) -> Source:
    source = Source(tmp_path)
    tiny_llama(source.directory)
    return source


@pytest.mark.parametrize(
    ("config", "shape", "published_parameters"),
    [
        (SMOLLM, (30, 9, 3, 64, 8192, 0), 135e6),
        (LLAMA_8B, (32, 32, 8, 128, 131072, 0), 8.03e9),
        (GPT2, (12, 12, 12, 64, 1024, 0), 124e6),
        (LLAVA, (32, 32, 32, 128, 4096, 576), 7.06e9),
    ],
)
def test_the_configuration_alone_gives_the_shape_and_nearly_the_size(config, shape, published_parameters):
    checkpoint = described(config)
    names = ("layers", "heads", "kv_heads", "head_size", "context_length", "visual_tokens")
    for name, value in zip(names, shape, strict=True):
        assert getattr(checkpoint, name) == value, name
    assert checkpoint.parameters == pytest.approx(published_parameters, rel=0.01)


def test_vila_merges_four_patches_into_a_token():
    assert described(VILA).visual_tokens == 196  # 27 patches a side, padded to 28
    assert described(VILA).image_size == 384


def test_newer_spellings_are_read():
    config = {key: value for key, value in SMOLLM.items() if key != "torch_dtype"}
    found = described(config | {"dtype": "float16", "head_dim": 128})
    assert found.dtype == "float16"
    assert found.head_size == 128


@pytest.mark.parametrize(
    ("config", "reason", "words"),
    [
        (SMOLLM | {"quantization_config": {"quant_method": "awq"}}, UNSUPPORTED, "quantized with awq"),
        (SMOLLM | {"architectures": ["BertModel"]}, UNSUPPORTED, "['BertModel'] of config.json name no text gen"),
        (SMOLLM | {"torch_dtype": "int8"}, UNSUPPORTED, "the weights are int8"),
        (LLAVA | {"text_config": {"model_type": "qwen2"}}, UNSUPPORTED, "inside is of type qwen2"),
        (LLAVA | {"vision_config": CLIP | {"model_type": "pixtral"}}, UNSUPPORTED, "clip_vision_model, not pixtral"),
        (LLAVA | {"vision_config": CLIP | {"image_size": 13}}, CORRUPT, "image_size 13 is below the patch_size 14"),
        (LLAVA | {"vision_config": None}, UNSUPPORTED, "image_size: Field required"),
        (SMOLLM | {"num_attention_heads": 0}, CORRUPT, "num_attention_heads"),
        ({}, CORRUPT, "neither model_type nor architectures"),
    ],
)
def test_a_configuration_that_cannot_be_served(config, reason, words):
    found, message = refusal(described, config)
    assert found is reason
    assert words in message


def test_only_what_is_needed_is_collected_and_the_weights_come_last(source):
    for name in ("pytorch_model.bin", "modeling_mine.py", "README.md"):
        (source / name).write_text("not wanted")
    assert source.collected().parameters == 34976
    assert list_files(source.copy) == FILES
    assert source.asked[-1] == "model.safetensors"


def test_each_shard_is_fetched_once_and_counted(source):
    source.shard("b.safetensors", "a.safetensors", "b.safetensors")
    write_weights(source / "a.safetensors", "x", (3, 5))
    write_weights(source / "b.safetensors", "y", (7,))
    assert source.collected().parameters == 22
    assert source.asked[-3:] == ["model.safetensors.index.json", "a.safetensors", "b.safetensors"]


def test_vila_is_three_checkpoints(tmp_path):
    source = Source(tmp_path)
    tiny_vila(source.directory)
    assert source.collected().parameters == 34976 + 2 * 256 * 32
    assert list_files(source.copy) == list_files(source.directory)


@pytest.mark.parametrize("name", [*FILES, "generation_config.json"])
@pytest.mark.parametrize(
    ("content", "reason", "words"),
    [
        (POINTER, Reason.GIT_LFS_POINTER, "is a git-LFS pointer of 134 bytes"),
        (codecs.BOM_UTF8 + b"\r\n<!DOCTYPE html><title>Sign in</title>", CORRUPT, "is an HTML or XML page"),
        (b"", CORRUPT, "is empty"),
    ],
    ids=["pointer", "html", "empty"],
)
def test_a_pointer_a_web_page_or_an_empty_file_is_named(source, name, content, reason, words):
    (source / name).write_bytes(content)
    found, message = refusal(source.collected)
    assert found is reason
    assert message.startswith(f"{name} {words}")


@pytest.mark.parametrize(
    ("name", "kept", "words"),
    [
        ("config.json", 40, "config.json is not valid JSON"),
        ("tokenizer.json", 40, "tokenizer.json is not valid JSON"),
        ("model.safetensors", 5, "model.safetensors (5 bytes) is cut short"),
        ("model.safetensors", 40, "model.safetensors (40 bytes) is cut short"),
        ("model.safetensors", -1, "model.safetensors is cut short: it has"),
    ],
)
def test_a_truncated_file(source, name, kept, words):
    (source / name).write_bytes((source / name).read_bytes()[:kept])
    found, message = refusal(source.collected)
    assert found is CORRUPT
    assert words in message


@pytest.mark.parametrize("header", [{}, [], {"x": 1}, {"x": {"shape": [10**9], "data_offsets": [0, 0]}}])
def test_a_header_that_describes_no_real_tensors(source, header):
    text = json.dumps(header).encode()
    (source / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    found, message = refusal(source.collected)
    assert found is CORRUPT
    assert "model.safetensors" in message


def test_json_saved_on_windows_is_read(source):
    plain = describe(source.directory)
    for path in source.directory.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert source.collected() == plain


@pytest.mark.parametrize("shard", ["../x.safetensors", "/x.safetensors", "a/../../x.safetensors", "..\\x.safetensors"])
def test_a_shard_outside_the_directory_is_never_asked_for(source, shard):
    source.shard(shard)
    message = f"model.safetensors.index.json lists {shard!r}, which is not a file beside it"
    assert refusal(source.collected) == (CORRUPT, message)
    assert shard not in source.asked


def test_a_missing_shard(source):
    source.shard("gone.safetensors")
    assert refusal(source.collected) == (CORRUPT, "the index lists gone.safetensors, which the source lacks")


@pytest.mark.parametrize("indexed", [False, True])
def test_pickled_weights_are_never_fetched(source, indexed):
    shutil.copy(source / "model.safetensors", source / "pytorch_model.bin")
    source.shard("pytorch_model.bin")
    if not indexed:
        (source / "model.safetensors.index.json").unlink()
    assert refusal(source.collected)[0] is UNSUPPORTED
    assert "pytorch_model.bin" not in source.asked


@pytest.mark.parametrize(
    ("name", "content", "reason", "words"),
    [
        ("config.json", None, Reason.SOURCE_NOT_FOUND, "there is no config.json"),
        ("config.json", TINY_LLAMA | {"hidden_size": "wide"}, CORRUPT, "hidden_size"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT8"}}, UNSUPPORTED, "is quantized with INT8"),
        ("config.json", TINY_LLAMA | {"rope_parameters": {"rope_type": "new"}}, UNSUPPORTED, "rope type 'new'"),
        ("tokenizer.json", None, CORRUPT, "it needs tokenizer.json, or tokenizer.model, or vocab.json with merges.txt"),
    ],
)
def test_a_small_file_decides_before_any_weights_are_fetched(source, name, content, reason, words):
    (source / name).unlink(missing_ok=True)
    if content:
        write_json(source / name, content)
    found, message = refusal(source.collected)
    assert found is reason
    assert words in message
    assert "model.safetensors" not in source.asked
