"""Each reason that the checks of a repository or a checkpoint can give, in the words of the program that would fail.

tests/serving/test_load_failures.py does the same with the real Triton, for the faults that need no GPU.
"""

import re
from pathlib import Path

import pytest

from enginefleet import engine
from enginefleet.diagnosis import Reason, diagnose_text

LOAD = "E0102 03:04:05.6 1 model_lifecycle.cc:1] failed to load 'net' version 1:"
TOKENIZER_FRAME = '  File "/lib/transformers/tokenization_utils_base.py", line 9, in _from_pretrained'

WORDS = {
    Reason.INVALID_REPOSITORY: [
        f"{LOAD} Unavailable: unable to find '/m/net/1/model.onnx' for model instance 'net'",
        "I0102 03:04:05.6 1 pb_stub.cc:1] Failed to preinitialize Python stub: Python model file not found in '/m/a'",
        f"{LOAD} Invalid argument: Batching library path not found: /m/net/batch.so",
    ],
    Reason.TRITON_CONFIG_MISMATCH: [
        f"{LOAD} Invalid argument: unknown Execution Accelerator 'warp' is requested",
        f"{LOAD} Internal: configuration specified sequence control 'go', but model does not provide that input",
    ],
    Reason.BACKEND_MISSING: [
        f"{LOAD} Invalid argument: unable to find 'libtriton_warp.so' for model 'net', searched: /m/net/1",
        "E0102 03:04:05.6 1 a.cc:1] unable to find 'libtritonrepoagent_sum.so' for repo agent 'sum', searched: /opt",
    ],
    Reason.PYTHON_MODEL_FAILED: [
        f"{LOAD} Internal: SyntaxError: '(' was never closed (model.py, line 7)",
        "| net | 1 | UNAVAILABLE: Internal: TabError: inconsistent use of tabs (model.py, line 7) |",
        f"{LOAD} Internal: NameError: name 'np' is not defined",
    ],
    Reason.MISSING_PYTHON_MODULE: [f"{LOAD} Internal: ModuleNotFoundError: No module named 'warp'"],
    Reason.RUNTIME_BROKEN: [f"{LOAD} Invalid argument: unable to find backend library for backend 'tensorrt', try"],
    Reason.MISSING_EXTERNAL_DATA: [f"{LOAD} Internal: onnx runtime error 1: cannot get file size [/m/net.onnx_data]"],
    Reason.UNSAFE_EXTERNAL_DATA: [f"{LOAD} Internal: onnx runtime error 1: External data path '../w' escapes"],
    Reason.CORRUPT_ONNX: [f"{LOAD} Internal: onnx runtime error 7: Load model failed:Protobuf parsing failed."],
    Reason.MODEL_TOO_LARGE: ["ValueError: Message onnx.ModelProto exceeds maximum protobuf size of 2GB"],
    Reason.UNSUPPORTED_DATA_TYPE: [f"{LOAD} Internal: unsupported datatype COMPLEX64 for input 'x' for model 'net'"],
    Reason.UNSUPPORTED_OPERATOR: [f"{LOAD} Internal: Fatal error: ours:Warp(-1) is not a registered function/op"],
    Reason.UNSUPPORTED_QUANTIZATION: ["[E] While parsing node number 4 [DynamicQuantizeLinear]"],
    Reason.INVALID_PROFILE: ["[E] x: number of dimensions is 2 but profile 0 has 3"],
    Reason.MISSING_OPTIMIZATION_PROFILE: ["[E] no optimization profile has been defined"],
    Reason.SOURCE_NOT_FOUND: ["AssertionError: Please provide a Hugging Face model as the input to the LLM API."],
    Reason.GIT_LFS_POINTER: ["OSError: You seem to have cloned a repository without having git-lfs installed."],
    Reason.CORRUPT_CHECKPOINT: [
        "RuntimeError: No weight files found in /m.",
        "FileNotFoundError: No such file or directory: /m/model-00002-of-00003.safetensors",
        "OSError: It looks like the config file at '/m/config.json' is not a valid JSON file.",
        "ValueError: Unrecognized model in /m. Should have a `model_type` key in its config.json",
        "OSError: Can't load tokenizer for '/m'.",
        f"{TOKENIZER_FRAME}\njson.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
        "ValueError: Pre-quantized checkpoint must have quant_algo.",
    ],
    Reason.UNSUPPORTED_MODEL: [
        f"{LOAD} Internal: ValueError: Unknown architecture for AutoModelForCausalLM: WarpForCausalLM",
        "ValueError: Unsupported rotary scaling type: warp",
        "NotImplementedError: Unsupported quantization_config: {'quant_method': 'warp'}.",
        "ValueError: 'W2' is not a valid QuantAlgo",
        "ValueError: Unsupported weights_quant_strategy: tensor.",
        "ValueError: The repository /m contains custom code which must be executed to correctly load the model.",
    ],
    Reason.TOKEN_LIMIT_EXCEEDED: ["[ERROR] Prompt length (900) exceeds maximum input length (512)."],
    Reason.PARALLELISM_MISMATCH: ["AssertionError: TP has to be either 1, 2, 4 or 8"],
    Reason.DTYPE_NOT_ON_GPU: ["[ERROR] Assertion failed: Unsupported data type, pre SM 80 GPUs do not support bf16"],
    Reason.UNSUPPORTED_SM: ["RuntimeError: CUDA error: no kernel image is available for execution on the device"],
    Reason.MEMORY_POOLS_UNSUPPORTED: ["[ERROR] CUDA runtime error in cudaMemPoolCreate(p): operation not supported"],
    Reason.GPU_OUT_OF_MEMORY: [
        "AssertionError: Impossible to fit in any sequence in kvCache",
        "[ERROR] maxTokensInPagedKvCache (64) must be large enough to process at least 1 sequence to completion",
    ],
    Reason.HOST_OUT_OF_MEMORY: ["mpirun noticed that process rank 0 exited on signal 9 (Killed)."],
    Reason.ACCURACY_LOSS: ["RuntimeError: probability tensor contains either `inf`, `nan` or element < 0"],
    Reason.ENGINE_WRONG_SM: ["[E] The engine plan file is generated on an incompatible device"],
}
# Upstream sees only what follows from these.
SHOWS_AS = {
    Reason.PREBUILT_ENGINE: Reason.ENGINE_WRONG_SM,
    Reason.INVALID_SPEC: Reason.PARALLELISM_MISMATCH,
    Reason.MODEL_DOES_NOT_FIT: Reason.GPU_OUT_OF_MEMORY,  # a log does not say what else holds the GPU's memory
}


def test_each_reason_of_the_checks_has_upstreams_words():
    root = Path(engine.__file__).parent
    sources = "".join(path.read_text() for part in ("model_repository", "llm") for path in (root / part).rglob("*.py"))
    given = {Reason[name] for name in re.findall(r"\bReason\.([A-Z_]+)", sources)} - {Reason.UNKNOWN}
    assert {Reason.INVALID_REPOSITORY, Reason.CORRUPT_CHECKPOINT, *SHOWS_AS} < given
    assert {SHOWS_AS.get(reason, reason) for reason in given} - WORDS.keys() == set()


@pytest.mark.parametrize(("reason", "log"), [(reason, log) for reason in WORDS for log in WORDS[reason]])
def test_upstreams_words_name_the_reason(reason, log):
    assert diagnose_text(log).reason is reason


@pytest.mark.parametrize(
    "log",
    [
        f"{LOAD} Internal: RuntimeError: the executor stopped\n  /lib/tensorrt_llm/executor/proxy.py(9): start",
        f"{LOAD} Internal: RuntimeError: NCCL error: remote process exited",
    ],
)
def test_a_library_that_fails_under_a_python_model_is_not_blamed_on_its_code(log):
    assert diagnose_text(log).reason is Reason.UNKNOWN
