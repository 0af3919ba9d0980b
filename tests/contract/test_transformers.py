"""transformers 4.57 reads the right settings from what transformers 5 saves, once we have rewritten the files."""

import json
from pathlib import Path

import pytest

from e2e.cluster.shell import CommandError
from e2e.models import checkpoints
from enginefleet.engine.llm.checkpoint.files import list_files
from enginefleet.engine.llm.checkpoint.transformers4 import runtime_files
from tests.contract.transformers_releases import FAMILIES, READING, SAVING, as_read, python, saved_configurations


def rewrite(source: Path, target: Path) -> Path:
    runtime_files(source, {name: name for name in list_files(source)}).write(target, source, source, Path.symlink_to)
    return target


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    return as_read(rewrite(saved_configurations(), tmp_path_factory.mktemp("placed")))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rope_base_arrives(read, family):
    assert read[family]["rope_theta"] == 123456


@pytest.mark.long
def test_transformers_5_reads_the_same_rope_settings_from_the_rewritten_files(tmp_path):
    saved, older = as_read(saved_configurations(), SAVING), as_read(rewrite(saved_configurations(), tmp_path), SAVING)

    def rope(settings):
        return {
            key: rope(value) if isinstance(value, dict) else value for key, value in settings.items() if key != "type"
        }

    for family in FAMILIES:
        assert rope(older[family]["rope_parameters"]) == rope(saved[family]["rope_parameters"]), family


def test_without_the_rewrite_the_rope_base_is_silently_lost(tmp_path):
    (tmp_path / "qwen2").symlink_to(saved_configurations() / "qwen2")
    assert as_read(tmp_path)["qwen2"]["rope_theta"] == 10000


def test_the_other_settings_that_change_answers_arrive(read):
    scaling = {name: config.get("rope_scaling") for name, config in read.items()}
    assert scaling["llama"]["rope_type"] == "llama3"
    assert scaling["llama"]["high_freq_factor"] == 4
    assert scaling["qwen3"]["type"] == "yarn"
    assert scaling["qwen3"]["factor"] == 8
    assert scaling["qwen2"] is None
    assert scaling["phi3"]["long_factor"][0] == 2
    assert read["phi3"]["original_max_position_embeddings"] == 4096
    assert scaling["qwen2_5_vl"]["mrope_section"] == [16, 24, 24]
    assert scaling["gemma3"]["factor"] == 8
    assert read["gemma3"]["rope_local_base_freq"] == 777
    assert read["qwen3_moe"]["num_experts"] == 64


def test_a_tokenizer_loads_with_its_special_tokens_and_its_template(tmp_path):
    save = "import sys, transformers as t; k = t.PreTrainedTokenizerFast.from_pretrained(sys.argv[1]);"
    save += "k.add_special_tokens({'extra_special_tokens': ['<|tool|>']}); k.save_pretrained(sys.argv[2])"
    python(SAVING, save, checkpoints.smollm(), tmp_path / "saved")
    ask = "import json, sys, transformers as t; k = t.AutoTokenizer.from_pretrained(sys.argv[1]);"
    ask += "chat = k.apply_chat_template([{'role': 'user', 'content': 'Hi'}], tokenize=False);"
    ask += "print(json.dumps([k.all_special_tokens, chat]))"
    with pytest.raises(CommandError):
        python(READING, ask, tmp_path / "saved")
    special, chat = json.loads(python(READING, ask, rewrite(tmp_path / "saved", tmp_path / "placed")))
    assert "<|tool|>" in special
    assert "<|im_start|>user\nHi" in chat
