"""The weights, KV cache and recurrent state are counted correctly for models whose layers differ."""

import json

import pytest

from enginefleet.api.gpunode import Gpu
from enginefleet.api.spec.llm import LlmOptions
from enginefleet.engine.llm.checkpoint.configuration import describe_config
from enginefleet.engine.llm.checkpoint.transformers4 import runtime_files
from enginefleet.engine.llm.planning.gpu_fit import bytes_per_gpu, gpu_problem
from enginefleet.engine.llm.repository.pytorch_backend import cache_settings
from tests.unit.engine.llm.configs import LLAMA_8B, described, limits, refusal, write_json
from tests.unit.engine.llm.hybrid_configs import GEMMA_4, PATTERN, QWEN_NEXT, SUPER, SUPER_AS_A_LIST, searched
from tests.unit.engine.llm.planning.test_backend import BOTH, CONFIGS, PYTORCH_ONLY, backend

NEWER_LAYER_NAMES = [
    {"mamba": "linear_attention", "attention": "full_attention"}.get(name, name)
    for name in SUPER_AS_A_LIST["layers_block_type"]
]


def caches(config):
    return [(kind.layers, kind.kv_heads, kind.head_size, kind.window) for kind in described(config).cached_layers]


def cache_bytes(checkpoint, **options):
    return bytes_per_gpu(checkpoint.replace(parameters=0, weight_bytes=None), LlmOptions(**options))


def as_rewritten(tmp_path, config):
    write_json(tmp_path / "config.json", config)
    return json.loads(runtime_files(tmp_path, {"config.json": "config.json"}).texts["config.json"])


@pytest.mark.parametrize(
    ("config", "billions", "layers", "cached"),
    [
        (SUPER, 120.7, 88, [(8, 2, 128, None)]),
        (SUPER_AS_A_LIST, 120.7, 88, [(8, 2, 128, None)]),
        (SUPER_AS_A_LIST | {"layers_block_type": NEWER_LAYER_NAMES}, 120.7, 88, [(8, 2, 128, None)]),
        (QWEN_NEXT, 79.7, 48, [(12, 2, 256, None)]),
        (GEMMA_4, 30.7, 60, [(50, 16, 256, 1024), (10, 4, 512, None)]),
        (CONFIGS["gpt_oss"], 116.8, 36, [(18, 8, 64, 128), (18, 8, 64, None)]),
        (CONFIGS["deepseek_v3"], 671, 61, [(61, 1, 288, None)]),
    ],
)
def test_published_models_come_to_their_published_sizes(config, billions, layers, cached):
    assert described(config).parameters == pytest.approx(billions * 1e9, rel=0.005)
    assert described(config).layers == layers
    assert caches(config) == cached


def test_blocks_that_a_search_dropped_or_narrowed_are_counted_as_they_are():
    config = searched(
        ({"n_heads_in_group": 4}, {"ffn_mult": 3.0}),
        ({"no_op": True}, {"ffn_mult": 0.5}),
        ({"replace_with_linear": True}, {"no_op": True}),
    )
    # Queries and output of 512, keys and values of 128, MLPs of 1024 and 256, one matrix, and two embeddings.
    assert described(config).parameters == 512 * (2 * 512 + 2 * 128 + 3 * 1024 + 3 * 256 + 512 + 2 * 1000)
    assert described(config).layers == 3
    assert caches(config) == [(1, 2, 64, None)]


def test_layers_that_share_a_cache_have_none_of_their_own():
    shared = GEMMA_4 | {"text_config": GEMMA_4["text_config"] | {"num_kv_shared_layers": 12}}
    assert caches(shared) == [(40, 16, 256, 1024), (8, 4, 512, None)]


def test_memory_has_a_window_for_sliding_layers_and_a_state_for_each_request():
    assert cache_bytes(described(GEMMA_4)) == 2 * 2 * (1024 * 50 * 16 * 256 + 8192 * 10 * 4 * 512)
    kv_cache, state = 2 * 2 * 8192 * 8 * 2 * 128, 2 * 40 * 128 * 64 * 128
    assert cache_bytes(described(SUPER), max_batch_size=32) == kv_cache + 32 * state
    assert cache_bytes(described(SUPER), max_batch_size=32, tensor_parallelism=2) == (kv_cache + 32 * state) // 2


def test_a_quantized_cache_takes_less():
    exported = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    assert 2 * cache_bytes(describe_config(lambda _: LLAMA_8B, exported)) == cache_bytes(described(LLAMA_8B))


def test_a_120b_hybrid_fits_the_gpus_that_it_is_published_for():
    def problem(gib, **options):
        gpu = Gpu(uuid="GPU-1", product="a card", sm=90, gpu_class="card", memory_mib=gib << 10)
        return gpu_problem(described(SUPER), LlmOptions(**options), BOTH, gpu)

    assert problem(80, tensor_parallelism=4) is None
    told = "KV cache 64 MiB (8,192 tokens x 8,192 bytes) + recurrent state 640 MiB (maxBatchSize 8 x 83,886,080 bytes)"
    assert problem(80).message.endswith(told)


def test_a_list_of_layers_reaches_the_runtime_as_the_pattern_that_it_reads(tmp_path):
    older = as_rewritten(tmp_path, SUPER_AS_A_LIST)
    assert older["hybrid_override_pattern"] == PATTERN
    assert older["num_hidden_layers"] == 88
    assert backend(SUPER) == "pytorch"


def test_reuse_of_the_cache_is_off_only_for_recurrent_layers():
    settings = [cache_settings(limits(config)).get("enable_block_reuse") for config in (SUPER, QWEN_NEXT, GEMMA_4)]
    assert settings == [False, False, None]


@pytest.mark.parametrize("architecture", ["Gemma4ForConditionalGeneration", "Gemma9ForConditionalGeneration"])
def test_rope_settings_by_layer_type_reach_a_newer_runtime_as_they_were_saved(tmp_path, architecture):
    config = GEMMA_4 | {"architectures": [architecture]}
    assert backend(config, PYTORCH_ONLY) == "pytorch"
    assert "tries it on a runtime with 1.3 or later" in refusal(backend, config)[1]
    with_code = config | {"auto_map": {"AutoConfig": "code.Config"}}
    assert as_rewritten(tmp_path, with_code) == config


def test_no_engine_is_built_where_only_some_layers_slide():
    alternating = CONFIGS["mistral"] | {"layer_types": ["full_attention", "sliding_attention"] * 16}
    assert backend(alternating) == "pytorch"
    assert described(alternating).attention_window is None
