"""Each model family gets the right backend and GPUs. The configurations come from the Hub and transformers 5."""

import json

import pytest

from enginefleet.api.gpunode import Gpu
from enginefleet.api.runtime import Runtime
from enginefleet.api.spec.llm import LlmOptions
from enginefleet.engine.llm.checkpoint.configuration import describe_config
from enginefleet.engine.llm.planning.backend import choose_backend
from enginefleet.engine.llm.planning.gpu_fit import gpu_problem
from tests.contract.transformers_releases import saved_configurations
from tests.unit.engine.llm.configs import described, published, refusal

BOTH = Runtime(triton_image="", tensorrt_version="10.14.1.48", tensorrt_llm_version="1.2.1")
PYTORCH_ONLY = Runtime(triton_image="", tensorrt_llm_version="1.3.0")
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), "tensorrt"),
    **dict.fromkeys(
        ("mixtral", "qwen3_moe", "gemma3_text", "gemma3", "phi3", "qwen2_5_vl", "deepseek_v3", "gpt_oss"), "pytorch"
    ),
}
CONFIGS = {name: json.loads((saved_configurations() / name / "config.json").read_text()) for name in FAMILIES}
SMOLLM_3, PYTHIA = published("HuggingFaceTB/SmolLM3-3B"), published("EleutherAI/pythia-70m")
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemm"}}


def backend(config, runtime=BOTH, asked=None):
    return choose_backend(described(config), LlmOptions(backend=asked), runtime)


def exported(family, scheme):
    return describe_config(lambda _: CONFIGS[family], {"quantization": {"quant_algo": scheme}})


def refused_on(checkpoint, sm, gib=80):
    gpu = Gpu(uuid="GPU-1", product="a card", sm=sm, gpu_class="card", memory_mib=gib << 10)
    return (problem := gpu_problem(checkpoint, LlmOptions(), BOTH, gpu)) and problem.reason


@pytest.mark.parametrize("family", FAMILIES)
def test_engines_are_built_where_possible_and_pytorch_takes_the_rest(family):
    assert backend(CONFIGS[family]) == FAMILIES[family]
    assert backend(CONFIGS[family], PYTORCH_ONLY) == backend(CONFIGS[family], asked="pytorch") == "pytorch"


def test_a_backend_that_cannot_serve_is_refused_with_the_one_that_can():
    message = refusal(backend, CONFIGS["mixtral"], asked="tensorrt")[1]
    assert "not for mixtral; build.llm.backend: pytorch would" in message
    assert "no engines are built" in refusal(backend, CONFIGS["llama"], PYTORCH_ONLY, "tensorrt")[1]


@pytest.mark.parametrize("config", [SMOLLM_3, PYTHIA], ids=["smollm3", "pythia"])
def test_an_architecture_is_refused_only_by_a_release_known_to_lack_it(config):
    assert f"does not know {config['architectures'][0]}" in refusal(backend, config)[1]
    assert backend(config, PYTORCH_ONLY) == "pytorch"


def test_an_auto_map_matters_only_where_the_architecture_is_not_built_in():
    own_code = {"auto_map": {"AutoConfig": "code.Config"}}
    assert backend(CONFIGS["phi3"] | own_code) == "pytorch"
    assert "its auto_map names is never run" in refusal(backend, SMOLLM_3 | own_code, PYTORCH_ONLY)[1]


@pytest.mark.parametrize(
    ("rope", "words"),
    [
        ({"rope_parameters": {"rope_type": "proportional"}}, "the rope type 'proportional'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "su"}}, "the rope type 'su'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "attention_factor": 1.5}}, "attention_factor: 1.5"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "truncate": False}}, "truncate: False"),
        ({"rope_parameters": CONFIGS["gemma3_text"]["rope_parameters"]}, "differ by the type of layer"),
    ],
)
def test_a_rope_setting_that_would_be_dropped_is_refused_by_name(rope, words):
    reason, message = refusal(described, CONFIGS["llama"] | rope)
    assert reason == "UnsupportedModel"
    assert words in message


@pytest.mark.parametrize("setting", [{"partial_rotary_factor": 0.5}, {"use_sliding_window": True}])
def test_a_setting_that_an_engine_would_lose_leads_to_pytorch(setting):
    assert backend(CONFIGS["qwen2"] | setting) == "pytorch"
    assert f"no engine with {next(iter(setting))}" in refusal(backend, CONFIGS["qwen2"] | setting, asked="tensorrt")[1]


@pytest.mark.parametrize(
    ("family", "billions"), [("mistral", 7.24), ("mixtral", 46.7), ("deepseek_v3", 671), ("gpt_oss", 117)]
)
def test_every_expert_counts_as_in_the_published_sizes(family, billions):
    assert described(CONFIGS[family]).parameters == pytest.approx(billions * 1e9, rel=0.02)


def test_memory_is_counted_by_the_size_of_the_quantized_weights():
    assert refused_on(described(CONFIGS["mixtral"]), 90) == "ModelDoesNotFit"
    assert [refused_on(exported("mixtral", "FP8"), 90, gib) for gib in (40, 48)] == ["ModelDoesNotFit", None]
    assert refused_on(exported("mixtral", "NVFP4"), 120, 32) is None


@pytest.mark.parametrize(
    ("checkpoint", "serving"),
    [
        (described(CONFIGS["llama"] | {"dtype": "float16"}), [80, 89, 90, 100, 120]),
        (exported("llama", "FP8"), [89, 90, 100, 120]),
        (exported("llama", "NVFP4"), [100, 120]),
        (exported("llama", "W4A8_AWQ"), [89, 90]),
        (described(CONFIGS["llama"] | AWQ), [80, 89, 90]),
    ],
)
def test_a_class_without_the_arithmetic_is_skipped(checkpoint, serving):
    assert [sm for sm in (75, 80, 89, 90, 100, 120) if not refused_on(checkpoint, sm)] == serving


def test_each_quantization_goes_to_the_backend_that_reads_it():
    assert backend(CONFIGS["qwen2"] | AWQ) == "tensorrt"
    assert backend(CONFIGS["llama"] | {"quantization_config": {"quant_method": "gptq", "bits": 4}}) == "tensorrt"
    assert choose_backend(exported("llama", "FP8"), LlmOptions(), BOTH) == "pytorch"
    assert "only as NVIDIA's Model Optimizer exports it" in refusal(backend, CONFIGS["mixtral"] | AWQ)[1]
    message = refusal(described, CONFIGS["llama"] | {"quantization_config": {"quant_method": "bitsandbytes"}})[1]
    assert "with bitsandbytes" in message
