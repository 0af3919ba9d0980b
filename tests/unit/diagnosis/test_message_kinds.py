"""Each kind of message, as the programs' sources word it, and errors that no rule knows."""

import pytest

from enginefleet.diagnosis import Reason, diagnose_text
from enginefleet.diagnosis.phrases import LinePattern, PatternMatcher

INSTALLER = "Starting installation of NVIDIA driver version 580.1 for Linux kernel version 6.8.0"
MISSED_PROBE = "Warning  Unhealthy  1m  kubelet  Readiness probe failed: connection refused"
OPTIMISING = "[I] [TRT] Local timing cache in use."
BUILT = "[I] [TRT] Engine generation completed in 3 seconds."

LOGS = {
    Reason.UNSUPPORTED_QUANTIZATION: [
        "In node 2 (QuantDequantLinearHelper): INVALID_NODE: TensorRT only supports symmetric quantization.",
        "[E] While parsing node number 4 [MatMulInteger]\n[E] Plugin not found, are the plugin name and version right?",
        "[E] Error Code 4: Internal Error (Calibration failure occurred with no scaling factors detected.)",
    ],
    Reason.UNSUPPORTED_OPERATOR: [
        "[E] Clip max value must be an initializer!",
        "[E] While parsing node number 9 [Pad]",
    ],
    Reason.UNSUPPORTED_DATA_TYPE: ["[E] TensorRT does not support UINT8 types for intermediate tensors!"],
    Reason.INVALID_GRAPH: [
        "[E] While parsing node number 9 [Add]\nINVALID_GRAPH: Node input was not registered.",
        "[E] Error Code 4: API Usage Error (join_2: IConcatenationLayer `inputs` must all be of the same type.)",
        "[E] Error Code 4: Internal Error (a complaint that a later TensorRT will make)",
    ],
    Reason.TENSOR_TOO_LARGE: ["[E] Error Code 4: Internal Error (scores: tensor volume exceeds (2^31)-1)"],
    Reason.BUILDER_INTERNAL_ERROR: [f"{OPTIMISING}\nSegmentation fault"],
    Reason.VERSION_CONFLICT: [
        "AttributeError: 'tensorrt.tensorrt.ICudaEngine' object has no attribute 'num_bindings'",
        "UNAVAILABLE: Not found: unable to load shared library: libwarp.so: undefined symbol: _Z4warpv",
        "ImportError: libcudart.so.11.0: cannot open shared object file",
        "[E] API Usage Error (Parameter check failed, condition: !config.getFlag(BuilderFlag::kINT8).)",
        "E0101 TRITONBACKEND API version: 1.2 does not support 'warp' TRITONBACKEND API version: 1.9",
        "Error: Unknown model file format version",
    ],
    Reason.MISSING_PYTHON_MODULE: ["| net | 1 | UNAVAILABLE: Internal: ModuleNotFoundError: No module named 'cv2' |"],
    Reason.INVALID_REQUEST: [
        "[400] inference input 'ids' data-type is 'INT32', but model 'net' expects 'INT64'",
        "[400] unexpected shape for input 'ids' for model 'net'. Expected [-1,8], got [8]",
        '{"error":"expected 2 inputs but got 1 inputs for model \'net\'"}',
        "< HTTP/1.1 400 Bad Request",
        "INVALID_ARGUMENT: unexpected 'content' for input tensor 'ids' for model 'net'",
    ],
    Reason.MESSAGE_TOO_LARGE: [
        "[StatusCode.RESOURCE_EXHAUSTED] Received message larger than max (9000000 vs. 4194304)"
    ],
    Reason.TRITON_CONFIG_INVALID: ["Error parsing text-format inference.ModelConfig: 3:17: Expected integer, got: $"],
    Reason.TRITON_CONFIG_MISMATCH: [
        "failed to load 'net' version 1: Invalid argument: unexpected inference input 'x' for model 'net'",
        "unable to find backend library for backend 'pytorch_libtorch'",
        "warmup setting expects 16 bytes",
    ],
    Reason.RUNTIME_BROKEN: ["Poll failed for model directory 'all': unexpected platform type 'ensemble' for all"],
    Reason.ENGINE_VERSION_MISMATCH: ["[ERROR] Assertion failed: d == a + length (warpPlugin.cpp:1)"],
    Reason.ILLEGAL_MEMORY_ACCESS: [
        "warp.cu:9: kernel: block: [1,0,0], thread: [7,0,0] Assertion `i < n` failed.",
        "[E] Cuda Error in execute: 719",
    ],
    Reason.GPU_OUT_OF_MEMORY: ["[E] Cuda Error in copyToDevice: 2"],
    Reason.UNSUPPORTED_SM: ["CUDA error 98 at warp.cu:9"],
    Reason.SOURCE_NOT_FOUND: ["at least one version must be available under the version policy of model 'net'"],
    Reason.CORRUPT_CHECKPOINT: ["SafetensorError: Error while deserializing header: HeaderTooSmall"],
    Reason.UNSUPPORTED_MODEL: ["RuntimeError: Unsupported model architecture: WarpForCausalLM"],
    Reason.PORT_IN_USE: ["failed to start HTTP service: Unavailable - Socket '0.0.0.0:8000' already in use"],
    Reason.PROBE_FAILED: [MISSED_PROBE, "Container triton failed liveness probe, will be restarted\nExit Code: 137"],
    Reason.HOST_OUT_OF_MEMORY: ["Exit Code: 137", "RuntimeError: bad allocation"],
    Reason.GPU_XID: ["CUDA error: device is busy or unavailable\nNVRM: status NV_ERR_RESET_REQUIRED"],
    Reason.PARALLELISM_MISMATCH: ["AssertionError: Engine world size (4) != Runtime world size (1)"],
    Reason.NO_PEER_ACCESS: ["NCCL WARN Cuda failure 'peer access is not supported between these two devices'"],
    Reason.FABRIC_MANAGER_NOT_READY: ["cuInit failed with CUDA error 802", "Error: system not yet initialized"],
    Reason.GPU_BUSY: ["RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"],
    Reason.DTYPE_NOT_ON_GPU: ["[E] Networks with BF16 precision require hardware with BF16 support."],
    Reason.DRIVER_INSTALL_FAILED: [
        "Could not resolve Linux kernel version",
        "modprobe: ERROR: could not insert 'nvidia': Key was rejected by service",
        f"{INSTALLER}\nE: Some index files could not be fetched",
    ],
    Reason.NVML_INIT_FAILURE: ["RuntimeError: CUDA failure 3: initialization error"],
    Reason.DRIVER_NOT_VISIBLE: [
        "Error: lstat /dev/nvidiactl: no such file or directory",
        "/dev/nvidia-uvm does not exist",
    ],
}


@pytest.mark.parametrize(("reason", "log"), [(reason, log) for reason in LOGS for log in LOGS[reason]])
def test_a_kind_of_message_names_its_reason(reason, log):
    assert diagnose_text(log).reason is reason


@pytest.mark.parametrize(
    "line",
    [
        "could not reach the licence server",
        "the worker gave an error and stopped",
        "dial tcp 192.0.2.1:80: connection refused",
        "INFO the model's load failed",
        "E warp.cc:12] something odd",
        "I0101 00:00:00.0 1 onnxruntime.cc:1] failed to stop OnnxLoader",
        "Signal (6) received.",
        "finished (interrupted by signal 11: SIGSEGV)",
        "net-0   0/1   Error   0   5m",
        "Warning  FailedKillPod  1m  kubelet  the runtime did not answer",
        "< HTTP/1.1 503 Service Unavailable",
        "段错误 (核心已转储)",
    ],
)
def test_an_error_that_no_rule_knows_is_unknown_with_its_line(line):
    diagnosis = diagnose_text(f"starting\n{line}\nstopping")
    assert diagnosis.reason == Reason.UNKNOWN
    assert diagnosis.evidence == (line,)


def test_a_line_with_a_level_is_better_evidence_than_one_without():
    assert diagnose_text('raise KeyError("it failed")\nKeyError: warp').evidence == ("KeyError: warp",)


@pytest.mark.parametrize(
    "log",
    [
        "| exit_on_error | 1 |\n| strict_readiness | 1 |",
        "Liveness: http-get http://:8000/ delay=0s timeout=1s period=10s #success=1 #failure=3",
        f"ContainersReady  True\n{MISSED_PROBE}",
        "12 passed, 0 failed",
        "NOTE: shared memory is limited to 64MB. This may be\ninsufficient for some models.",
        "Remapping Failure Occurred : No",
        "INFO installed a handler for SIGSEGV",
        "max absolute error 0.0004",
        "# HELP nv_inference_request_failure Number of failed inference requests",
        "host:1:1 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so.",
        "cannot use pinned memory, falling back to pageable memory",
        "UserWarning: No module named 'flash_attn'",
        "[W] [TRT] TensorRT was linked against cuDNN 8.9.0 but loaded cuDNN 8.7.0",
        "[W] [TRT] Missing scale and zero-point for tensor t, expect fall back to non-int8 implementation",
        f"could not open the timing cache\n{BUILT}",
        f"{INSTALLER}\nnvidia: module verification failed: signature missing - tainting kernel",
    ],
)
def test_error_words_in_a_healthy_log_are_no_failure(log):
    assert diagnose_text(log) is None


def test_a_crash_after_the_build_is_not_the_builders():
    assert diagnose_text(f"{OPTIMISING}\n{BUILT}\nSegmentation fault").reason is Reason.UNKNOWN


def test_a_failed_launch_is_the_reason_only_where_the_log_has_no_cause_for_it():
    launch = "[E] IExecutionContext::enqueueV3: Error Code 1: Cask (Cask convolution execution)"
    assert diagnose_text(launch).reason is Reason.KERNEL_LAUNCH_FAILED
    assert diagnose_text(f"{launch}\nCuda failure: misaligned address").reason is Reason.ILLEGAL_MEMORY_ACCESS


def test_nested_alternatives_are_refused():
    with pytest.raises(ValueError, match="do not nest"):
        PatternMatcher([LinePattern("(out of (gpu|host) memory|oom)")])
