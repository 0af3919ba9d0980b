"""`enginefleet validate` checks the example manifests, alone and against a checkpoint."""

import pytest
import yaml

from e2e.cluster.shell import REPOSITORY
from e2e.models.checkpoints import tiny_llama, tiny_llava
from tests.unit.cli.commands.test_validate import problems
from tests.unit.engine.llm.configs import GPT2, LLAVA, SMOLLM, write_json

EXAMPLES = REPOSITORY / "examples"


def example(name: str, **limits) -> str:
    document = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
    document["spec"]["build"]["llm"] |= limits
    return yaml.safe_dump(document)


@pytest.mark.parametrize(("name", "config", "make"), [("smollm", SMOLLM, tiny_llama), ("llava", LLAVA, tiny_llava)])
def test_the_examples_are_valid(tmp_path, name, config, make):
    manifest, whole = (EXAMPLES / f"{name}.yaml").read_bytes(), make(tmp_path / "whole")
    (alone := tmp_path / "alone").mkdir()
    assert problems(manifest) == []
    for model in (write_json(alone / "config.json", config), alone, whole, whole / "model.safetensors"):
        assert problems(manifest, "--model", model) == []


@pytest.mark.parametrize(
    ("limits", "field", "words"),
    [
        ({"maxInputLen": 1024}, "maxInputLen", "must be below maxSeqLen"),
        ({"maxNumTokens": 767}, "maxInputLen", "must not be above maxNumTokens"),
        ({"maxNumTokens": 768, "maxBatchSize": 769}, "maxBatchSize", "must not be above maxNumTokens"),
    ],
)
def test_limits_that_contradict_each_other_need_no_model(limits, field, words):
    ((reason, found, message),) = problems(example("smollm", **limits))
    assert reason == "InvalidSpec"
    assert found == f"spec.build.llm.{field}"
    assert words in message


def test_limits_that_contradict_the_checkpoint_need_it(tmp_path):
    manifest = example("llava", maxInputLen=512)
    assert problems(manifest) == []
    message = "a prompt needs 1 x 576 visual tokens + 64 of text = 640, but maxInputLen is 512"
    assert problems(manifest, "--model", tiny_llava(tmp_path)) == [("TokenLimitExceeded", "spec.build.llm", message)]


def test_a_configuration_under_another_name_is_read_whatever_lies_beside_it(tmp_path):
    (tiny_llama(tmp_path) / "model.safetensors").write_bytes(b"still downloading")
    manifest = example("smollm", maxSeqLen=2048)
    assert problems(manifest, "--model", write_json(tmp_path / "smollm.json", SMOLLM)) == []
    ((_, _, message),) = problems(manifest, "--model", write_json(tmp_path / "gpt2.json", GPT2))
    assert message == "maxSeqLen 2048 is above the checkpoint's context length of 1024"


def test_weights_are_checked_where_there_are_any(tmp_path):
    weights = tiny_llama(tmp_path) / "model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert [found[:2] for found in problems(example("smollm"), "--model", tmp_path)] == [
        ("GitLFSPointer", "spec.storageUri")
    ]
    weights.rename(tmp_path / "pytorch_model.bin")
    ((reason, _, message),) = problems(example("smollm"), "--model", tmp_path)
    assert reason == "UnsupportedModel"
    assert "Pickled weights" in message


def test_a_directory_that_is_no_checkpoint(tmp_path):
    found = problems(example("smollm"), "--model", tmp_path)
    assert found == [("CorruptCheckpoint", "spec.storageUri", "the checkpoint has no config.json")]
