"""A checkpoint gets the same result from `validate` on its directory or its config.json, and from the source pod."""

import json

import pytest
from click.testing import CliRunner

from e2e.models.checkpoints import TINY_LLAMA, tiny_llama
from enginefleet.cli.commands.validate import validate
from enginefleet.engine.llm.checkpoint.configuration import describe_config
from enginefleet.engine.llm.checkpoint.directory import describe_local
from enginefleet.engine.llm.checkpoint.transformers4 import runtime_files
from tests.unit.engine.llm.checkpoint.test_directory import Source
from tests.unit.engine.llm.configs import LLAMA_8B, described, refusal, write_json
from tests.unit.engine.llm.hybrid_configs import GEMMA_4, SUPER, SUPER_AS_A_LIST, mixed
from tests.unit.engine.llm.planning.test_backend import PYTORCH_ONLY, backend, refused_on
from tests.unit.engine.llm.test_validate import example

MODELOPT = {"producer": {"name": "modelopt"}}
EXPORTED, BY_LAYER, CONFIG = "hf_quant_config.json", "quant_cfg.json", "config.json"
UNLISTED_LAYERS = {"quantization": {"quant_algo": "MIXED_PRECISION"}}
VALID, UNSUPPORTED, CORRUPT = None, "UnsupportedModel", "CorruptCheckpoint"
# The files that differ from a tiny Llama's, where None is an absent one.
CASES = {
    "plain": ({}, VALID),
    "layers in a list": ({CONFIG: SUPER_AS_A_LIST}, VALID),
    "rope by layer type": ({CONFIG: GEMMA_4}, VALID),
    "mixed": ({EXPORTED: {"quantization": mixed("FP8", "NVFP4")}}, VALID),
    "mixed, at the top": ({EXPORTED: MODELOPT | mixed("FP8", "W4A16_NVFP4")}, VALID),
    "mixed, in config.json": ({CONFIG: TINY_LLAMA | {"quantization_config": MODELOPT | mixed("FP8")}}, VALID),
    "mixed, in a third file": ({EXPORTED: UNLISTED_LAYERS, BY_LAYER: mixed("FP8", "NVFP4")}, VALID),
    "only the cache": ({EXPORTED: {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}}, VALID),
    "UTF-16": ({CONFIG: json.dumps(TINY_LLAMA).encode("utf-16")}, VALID),
    "sizes of 0": ({CONFIG: TINY_LLAMA | {"head_dim": 0, "moe_intermediate_size": 0, "text_config": None}}, VALID),
    "a size with a point": ({CONFIG: TINY_LLAMA | {"max_position_embeddings": 4096.0}}, VALID),
    "a size for each layer": ({CONFIG: TINY_LLAMA | {"intermediate_size": [64, 32]}}, VALID),
    "INT8": ({EXPORTED: {"quantization": {"quant_algo": "W8A8_SQ_PER_CHANNEL"}}}, UNSUPPORTED),
    "one layer in INT8": ({EXPORTED: {"quantization": mixed("FP8", "INT8")}}, UNSUPPORTED),
    "a new form of settings": ({EXPORTED: {"recipes": []}}, UNSUPPORTED),
    "a new rope": ({CONFIG: TINY_LLAMA | {"rope_scaling": {"type": "spiral"}}}, UNSUPPORTED),
    "a new layer": ({CONFIG: SUPER | {"hybrid_override_pattern": "M*Z"}}, UNSUPPORTED),
    "a default left out": ({CONFIG: TINY_LLAMA | {"max_position_embeddings": None}}, UNSUPPORTED),
    "a million layers": ({CONFIG: TINY_LLAMA | {"num_hidden_layers": 10**6}}, UNSUPPORTED),
    "an encoder and a decoder": ({CONFIG: TINY_LLAMA | {"architectures": ["T5ForConditionalGeneration"]}}, UNSUPPORTED),
    "another tokenizer": ({"tokenizer.json": None, "tekken.json": {}}, UNSUPPORTED),
    "a tokenizer in code": ({"tokenizer.json": None, "tokenizer_config.json": {"auto_map": {"a": "b"}}}, UNSUPPORTED),
    "mixed, with no layers": ({EXPORTED: UNLISTED_LAYERS}, CORRUPT),
    "settings cut short": ({EXPORTED: b'{"quantization": {'}, CORRUPT),
    "a template that is a page": ({"chat_template.jinja": b"<!DOCTYPE html>"}, CORRUPT),
    "weights cut short": ({"model.safetensors": b"half"}, CORRUPT),
}


def validated(model, *options):
    return CliRunner().invoke(validate, ["-", "--model", str(model), *options], input=example("smollm")).stdout


@pytest.mark.parametrize(("changes", "reason"), CASES.values(), ids=CASES)
def test_validate_and_fetch_agree(tmp_path, changes, reason):
    source = Source(tmp_path)
    tiny_llama(source.directory)
    for name, content in changes.items():
        (source / name).unlink(missing_ok=True)
        if content is not None:
            (source / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())

    report = validated(source.directory, "-o", "json")
    assert validated(source / CONFIG, "-o", "json") == report
    said = [(problem["reason"], problem["message"]) for problem in json.loads(report)["problems"]]
    if reason:
        assert said == [refusal(source.collected)]
    else:
        assert json.loads(report).get("checkpoint") == source.collected().to_json()
    assert [found for found, _ in said] == [reason] * bool(reason)
    if reason == UNSUPPORTED:
        assert said[0][1].startswith("enginefleet ")
        assert "TensorRT-LLM" not in said[0][1]


def test_settings_beside_a_configuration_count_without_weights_and_stray_files_do_not(tmp_path):
    write_json(tmp_path / CONFIG, SUPER)
    write_json(tmp_path / EXPORTED, {"quantization": mixed("NVFP4", "FP8", "W4A16_NVFP4")})
    (tmp_path / "training_args.bin").touch()
    (tmp_path / "other").mkdir()
    (tmp_path / "other/model.pt").touch()
    assert validated(tmp_path) == validated(tmp_path / CONFIG) == validated(tmp_path / EXPORTED)
    summary, memory, runtime = validated(tmp_path).splitlines()[1:]
    assert summary.endswith("layers: 88, of which 8 with a KV cache; about 120.7B parameters in FP8+NVFP4+W4A16_NVFP4")
    assert 60_000 < int(memory.split()[-2].replace(",", "")) < 70_000
    assert runtime == "  runtime: TensorRT-LLM 1.3 or later, for W4A16_NVFP4"


def test_utf_16_reaches_the_runtime_as_utf_8(tmp_path):
    (tiny_llama(tmp_path) / "tokenizer.json").write_text('{"model": "é"}', encoding="utf-16")
    describe_local(tmp_path)
    assert runtime_files(tmp_path, {"t.json": "tokenizer.json"}).texts == {"t.json": '{"model": "é"}'}


@pytest.mark.parametrize(
    ("schemes", "serving"),
    [(("FP8", "NVFP4"), [100, 120]), (("FP8", "W4A16_AWQ"), [89, 90]), (("FP8_PB_WO", "NVFP4"), [100])],
)
def test_mixed_precision_needs_a_gpu_that_serves_every_layer(schemes, serving):
    checkpoint = describe_config(lambda _: LLAMA_8B, {"quantization": mixed(*schemes)})
    assert [sm for sm in (80, 89, 90, 100, 120) if not refused_on(checkpoint, sm)] == serving


def compressed(**groups):
    def group(bits, weights, inputs):
        stored = {"type": "float", "num_bits": bits, "strategy": weights}
        return {"weights": stored, "input_activations": inputs and {"strategy": inputs}}

    settings = {name: group(*values) for name, values in groups.items()}
    return {"quant_method": "compressed-tensors", "config_groups": settings}


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        (MODELOPT | {"quant_algo": "FP8"}, "FP8"),
        (compressed(group_0=(4, "tensor_group", "tensor_group")), "NVFP4"),
        (compressed(FP8_DYNAMIC=(8, "channel", "token")), "FP8_PER_CHANNEL_PER_TOKEN"),
        (compressed(group_0=(8, "block", "group"), group_1=(4, "group", None)), "FP8_BLOCK_SCALES+MXFP4"),
        ({"quant_method": "mxfp8"}, "MXFP8"),
    ],
)
def test_forms_that_came_with_1_3_are_served_from_there(stated, name):
    config = LLAMA_8B | {"quantization_config": stated}
    assert described(config).quantization == name
    assert backend(config, PYTORCH_ONLY) == "pytorch"
    assert "only on a runtime with 1.3 or later" in refusal(backend, config)[1]
