"""Limits get their defaults, and impossible ones are refused. The figures are published, or derived in comments."""

from itertools import product

import pytest
from pydantic import ValidationError

from enginefleet.api.gpunode import Gpu
from enginefleet.api.runtime import Runtime
from enginefleet.api.spec.llm import LlmOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.planning.backend import choose_backend
from enginefleet.engine.llm.planning.gpu_fit import bytes_per_gpu, gpu_problem
from enginefleet.engine.llm.planning.limits import resolve_limits
from tests.unit.engine.llm.configs import GPT2, LLAMA_8B, LLAVA, SMOLLM, VILA, described, limits, refusal

TOKENS, SPEC = Reason.TOKEN_LIMIT_EXCEEDED, Reason.INVALID_SPEC
ENGINES = Runtime(triton_image="t", tensorrt_llm_version="1.2.1", tensorrt_version="10.14.1.48")
LLM_API = Runtime(triton_image="t", tensorrt_llm_version="1.3.0")
EIGHT_B = described(LLAMA_8B).replace(parameters=8_000_000_000)


def gpu(product="NVIDIA A100", sm=80, **fields) -> Gpu:
    return Gpu(uuid="GPU-0", product=product, sm=sm, gpu_class="c", **{"memory_mib": 81920} | fields)


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (SMOLLM, {}, (8, 7680, 8192, 8192)),
        (LLAMA_8B, {}, (8, 7680, 8192, 8192)),  # not its context of 131,072
        (GPT2, {}, (8, 768, 1024, 8192)),  # a quarter is left for the answer
        (LLAVA, {}, (8, 3584, 4096, 8192)),
        (LLAMA_8B, {"max_input_len": 20000}, (8, 20000, 20512, 20000)),
        (LLAMA_8B, {"max_seq_len": 32768}, (8, 32256, 32768, 32256)),
        (SMOLLM, {"max_batch_size": 2, "max_seq_len": 100}, (2, 75, 100, 200)),
        (SMOLLM, {"max_num_tokens": 4}, (4, 4, 8192, 4)),
        (SMOLLM, {"max_batch_size": 10000}, (10000, 7680, 8192, 10000)),
        (SMOLLM, {"max_seq_len": 2}, (8, 1, 2, 16)),
        (LLAVA, {"max_seq_len": 641}, (8, 640, 641, 5128)),  # the image comes before the answer's quarter
    ],
)
def test_what_is_not_given_follows_from_what_is(config, options, expected):
    found = limits(config, **options)
    for name, value in zip(("max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens"), expected, strict=True):
        assert getattr(found, name) == value, name


@pytest.mark.parametrize("config", [SMOLLM, LLAVA], ids=["text", "vision"])
def test_limits_that_are_accepted_never_contradict_each_other(config):
    checkpoint, accepted = described(config), 0
    names = ("max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens")
    for values in product([None, 1, 2, 640, 641, 4096, 9000], repeat=4):
        try:
            found = resolve_limits(checkpoint, LlmOptions(**dict(zip(names, values, strict=True))))
        except (ValidationError, Failure):
            continue
        accepted += 1
        assert checkpoint.visual_tokens < found.max_input_len < found.max_seq_len <= checkpoint.context_length
        assert max(found.max_input_len, found.max_batch_size) <= found.max_num_tokens
        assert found.max_seq_len <= found.min_cached_tokens(None) <= found.max_cached_tokens
        assert all(given in (None, getattr(found, name)) for name, given in zip(names[:3], values, strict=False))
    assert accepted > 100


@pytest.mark.parametrize(
    ("config", "options", "table", "encoder_batch"),
    [
        (LLAVA, {"max_batch_size": 32}, 18432, 32),
        (LLAVA, {}, 4608, 8),
        (VILA, {"max_images_per_request": 4}, 6272, 32),
        (SMOLLM, {}, 0, 0),
    ],
)
def test_the_prompt_table_and_the_encoder_cover_a_full_batch(config, options, table, encoder_batch):
    found = limits(config, **options)
    assert found.prompt_table == table
    assert found.encoder_batch == encoder_batch


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        (SMOLLM, None, "bfloat16"),
        (GPT2, None, "float16"),
        (GPT2, "float32", "float32"),
        (VILA, None, "float16"),  # though its language model is in bfloat16
    ],
)
def test_the_dtype(config, given, expected):
    assert limits(config, dtype=given).dtype == expected


@pytest.mark.parametrize(
    ("config", "options", "reason", "words"),
    [
        (GPT2, {"max_seq_len": 1025}, TOKENS, "maxSeqLen 1025 is above the checkpoint's context length of 1024"),
        (GPT2, {"max_input_len": 1024}, TOKENS, "maxInputLen 1024 + 1 token of answer = 1025 is above"),
        (LLAVA, {"max_input_len": 639}, TOKENS, "1 x 576 visual tokens + 64 of text = 640, but maxInputLen is 639"),
        (LLAVA, {"max_num_tokens": 600}, TOKENS, "= 640, but maxNumTokens is 600"),
        (LLAVA, {"max_seq_len": 640}, TOKENS, "= 640, but maxSeqLen is 640, answer included"),
        (LLAVA, {"max_images_per_request": 7}, TOKENS, "7 x 576 visual tokens + 64 of text = 4096, but the checkp"),
        (LLAVA, {"dtype": "bfloat16"}, SPEC, "dtype is bfloat16, but the vision encoder gives float16"),
        (SMOLLM, {"max_images_per_request": 1}, SPEC, "a model of type llama takes no image tensors"),
        (SMOLLM, {"tensor_parallelism": 2}, SPEC, "9 attention heads and 3 KV heads evenly; it can be 1, 3, 9"),
        (LLAMA_8B, {"tensor_parallelism": 3}, SPEC, "it can be 1, 2, 4, 8, 16"),
    ],
)
def test_a_refusal_shows_its_arithmetic(config, options, reason, words):
    found, message = refusal(limits, config, **options)
    assert found is reason
    assert words in message


def test_each_runtime_takes_its_own_families():
    def backend(runtime, checkpoint):
        try:
            return choose_backend(checkpoint, LlmOptions(), runtime)
        except Failure as failure:
            return failure.reason.value, failure.message.rpartition("; ")[2]

    checkpoints = [described(config) for config in (SMOLLM, GPT2, LLAVA, VILA)]
    assert [backend(ENGINES, checkpoint) for checkpoint in checkpoints] == ["tensorrt"] * 4
    refused = [
        ("UnsupportedModel", f"enginefleet serves {name} only as an engine")
        for name in ("gpt2", "llava", "llava_llama")
    ]
    assert [backend(LLM_API, checkpoint) for checkpoint in checkpoints] == ["pytorch", *refused]


def test_a_vgpu_without_memory_pools_gets_the_hypervisors_setting():
    problem = gpu_problem(EIGHT_B, LlmOptions(), ENGINES, gpu("GRID A100-40C", vgpu=True, memory_pools=False))
    assert problem.reason == "MemoryPoolsUnsupported"
    assert "the vGPU GRID A100-40C has no CUDA memory pools" in problem.message
    assert "enable_uvm=1" in problem.remedy
    assert gpu_problem(EIGHT_B, LlmOptions(), ENGINES, gpu(vgpu=True, memory_pools=True)) is None


def test_tensorrt_llm_1_needs_ampere_and_so_does_bfloat16_before_it():
    t4, older = gpu("Tesla T4", 75, memory_mib=15360), ENGINES.replace(tensorrt_llm_version="0.21.0")
    assert gpu_problem(described(SMOLLM), LlmOptions(dtype="float16"), ENGINES, t4).reason == "UnsupportedSM"
    problem = gpu_problem(described(SMOLLM), LlmOptions(), older, t4)
    assert problem.reason == "DtypeNotOnGPU"
    assert problem.message == "bfloat16 needs compute capability 8.0, and Tesla T4 has 7.5"
    assert gpu_problem(described(SMOLLM), LlmOptions(dtype="float16"), older, t4) is None
    assert gpu_problem(described(SMOLLM), LlmOptions(), ENGINES, gpu(sm=80)) is None


def test_a_model_that_does_not_fit_is_refused_with_the_figures():
    # 16e9 bytes are 15,258.8 MiB. A token takes 2 x 32 layers x 8 heads x 128 x 2 bytes = 128 KiB.
    problem = gpu_problem(EIGHT_B, LlmOptions(), ENGINES, gpu("NVIDIA A2", 86, memory_mib=16282))
    assert problem.reason == "ModelDoesNotFit"
    assert problem.message == (
        "each GPU needs 16,283 MiB, and NVIDIA A2 has 16,282 MiB:"
        " weights 15,259 MiB (8,000,000,000 parameters x 2 bytes / tensorParallelism 1)"
        " + KV cache 1,024 MiB (8,192 tokens x 131,072 bytes)"
    )
    assert gpu_problem(EIGHT_B, LlmOptions(), ENGINES, gpu(memory_mib=16283)) is None
    assert gpu_problem(EIGHT_B, LlmOptions(), ENGINES, gpu(memory_mib=0)) is None  # unknown


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tensor_parallelism": 2}, 8 * 10**9 + 2**29),
        ({"tensor_parallelism": 16}, 10**9 + 2**27),  # each of the 8 KV heads is on two ranks
        ({"dtype": "float32"}, 32 * 10**9 + 2**31),
        ({"max_batch_size": 256}, 16 * 10**9 + 2**31),  # 256 x 64 tokens are more than one sequence
    ],
)
def test_the_memory_of_one_gpu(options, expected):
    assert bytes_per_gpu(EIGHT_B, LlmOptions(**options)) == expected
