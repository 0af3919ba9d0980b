"""Each reason is recognised, causes beat symptoms, and healthy logs are left alone."""

import pytest

from enginefleet.diagnosis import Reason, diagnose, diagnose_text

NO_IMPLEMENTATION = "[E] Error Code 10: Internal Error (Could not find any implementation for node gemm_3.)"
SKIPPED_TACTIC = "[W] [TRT] Skipping tactic 2 due to insufficient memory on requested size of 4096"
DEVICE_SHORTAGE = "[W] Tactic Device request: 900MB Available: 80MB. Device memory is insufficient to use it."
OUT_OF_MEMORY = "[E] Error[2]: [buffer.cpp::resize::10] Error Code 2: OutOfMemory (no further information)"
FAULT = "[W] [TRT] GPU error while timing conv_1: an illegal memory access was encountered"
OLD_DRIVER = "cudaGetDeviceCount: CUDA driver version is insufficient for CUDA runtime version"
MODULE_ERROR = "E0102 03:04:05.6 1 logging.cc:40] Error Code 1: Myelin (CUDA error 300 loading a module.)"
NO_PLUGIN = "[E] getCreator: Error Code 4: API Usage Error (Cannot find plugin: Warp, version: 1)"
BUILT = "[I] [TRT] Engine generation completed in 12.5 seconds."
PASSED = "&&&& PASSED TensorRT.trtexec [TensorRT v101400] # trtexec --onnx=net.onnx"
FAILED = "&&&& FAILED TensorRT.trtexec [TensorRT v101400] # trtexec --onnx=net.onnx"

LINES = {
    Reason.ENGINE_WRONG_SM: ["[E] plan is generated on an incompatible device, expecting compute 9.0"],
    Reason.ENGINE_VERSION_MISMATCH: [
        "Error Code 6: expecting library version 11.1.0.106 got 10.16.1.11, please rebuild.",
        "magicTag == kEXPECTED_MAGIC_TAG failed.Engine created with incompatible serialization version",
    ],
    Reason.ENGINE_CORRUPT: [
        "[E] Serialization Error in verifyHeader: 0 (Magic tag does not match)",
        "ERROR: expecting library version 7.2.3 got 0.0.0, please rebuild.",
    ],
    Reason.ENGINE_WRITE_FAILED: ["PermissionError: [Errno 13] Permission denied: '/out/net.engine'"],
    Reason.MIXED_GPUS: ["Myelin (Compiled assuming that device 1 was SM 80, but device 1 is SM 90.)"],
    Reason.MISSING_PLUGIN: [NO_PLUGIN, "[E] Cannot deserialize plugin Warp"],
    Reason.BUILDER_INTERNAL_ERROR: [
        NO_IMPLEMENTATION,
        "[E] [graph.cpp::fuse::12] Error Code 2: Internal Error (Assertion nodes > 0 failed. )",
        "ERROR: myelinVersionMismatch : Compiled assuming that device 0 was SM 75, but device 0 is SM 0.",
    ],
    Reason.ACCURACY_LOSS: ["[E]   FAILED | Output: 'logits' | Difference exceeds tolerance (rel=0.1)"],
    Reason.UNSUPPORTED_OPERATOR: [
        "In node 3 with name: w and operator: Warp (checkFallbackPluginImporter): INVALID_NODE: creator",
        "In node 3 (parseNode): UNSUPPORTED_NODE: No importer registered for op: Warp",
    ],
    Reason.UNSUPPORTED_DATA_TYPE: ["[E] Unsupported ONNX data type: STRING (8)"],
    Reason.MISSING_EXTERNAL_DATA: ["[E] WeightsContext.cpp:190: Failed to open file: tensors.bin"],
    Reason.UNSAFE_EXTERNAL_DATA: ["ValidationError: the '../w.bin' points outside the directory"],
    Reason.GIT_LFS_POINTER: ['Error parsing text-format onnx.ModelProto has no field named "version".'],
    Reason.CORRUPT_ONNX: ["google.protobuf.message.DecodeError: Error parsing message"],
    Reason.MODEL_TOO_LARGE: ["ValueError: Message onnx.ModelProto exceeds maximum protobuf size of 2GB"],
    Reason.MISSING_OPTIMIZATION_PROFILE: ["[E] ids: dynamic input is missing dimensions in profile 0."],
    Reason.INVALID_PROFILE: ["[E] ids: number of dimensions is 2 but profile 0 has 3"],
    Reason.SHAPE_OUTSIDE_PROFILE: [
        "setInputShape: Set dimension [64,8] for tensor ids does not satisfy any optimization profiles.",
        "[400] inference request batch-size must be <= 8 for 'net'",
    ],
    Reason.TOKEN_LIMIT_EXCEEDED: ["[ERROR] Prompt length (900) exceeds maximum input length (512)"],
    Reason.TRITON_CONFIG_MISMATCH: [
        "| net | 1 | UNAVAILABLE: Invalid argument: unexpected datatype TYPE_FP16 for x, expecting TYPE_FP32"
    ],
    Reason.SOURCE_NOT_FOUND: ["HTTPError: 404 Client Error: Not Found for url: https://example.com/m.onnx"],
    Reason.SOURCE_UNAUTHORIZED: ["huggingface_hub.errors.GatedRepoError: access is restricted"],
    Reason.SOURCE_UNAVAILABLE: ["ProtocolError: ('Connection broken: IncompleteRead(5 bytes read)')"],
    Reason.GPU_OUT_OF_MEMORY: [
        OUT_OF_MEMORY,
        "cuMemAlloc_v2 failed with CUDA error 2 (CUDA_ERROR_OUT_OF_MEMORY: out of memory)",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
    Reason.ILLEGAL_MEMORY_ACCESS: [FAULT, "cuCtxSynchronize failed with CUDA error 700"],
    Reason.MEMORY_POOLS_UNSUPPORTED: ["CUDA runtime error in ::cudaMallocAsync(p, n): operation not supported"],
    Reason.UNSUPPORTED_SM: [
        "[E] 1: Unsupported SM: 0x502",
        "Target GPU SM 130 is not supported by this TensorRT",
    ],
    Reason.DRIVER_TOO_OLD: [
        OLD_DRIVER,
        "StartError: hook\\nnvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0",
    ],
    Reason.DRIVER_NOT_VISIBLE: [
        "libcuda.so.1: cannot open shared object file",
        "pynvml.NVMLError_LibraryNotFound: NVML Shared Library Not Found",
        "StartError: nvidia-container-cli: initialization error: nvml error: driver not loaded",
        "cuInit failed with CUDA error 100 (CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected)",
    ],
    Reason.NVML_INIT_FAILURE: [
        "Failed to initialize NVML: Driver/library version mismatch",
        "RM has detected an NVML/RM version mismatch.",
        "cuInit failed with CUDA error 803 (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: unsupported driver)",
    ],
    Reason.GPU_LOST: [
        "[  100.000001] NVRM: Xid (PCI:0000:01:00): 79, pid=1, GPU has fallen off the bus.",
        "UnexpectedAdmissionError: Allocate failed due to nvml: GPU is lost",
    ],
    Reason.GPU_XID: [
        "Jan  2 03:04:05 node-a kernel: NVRM: Xid (PCI:0000:01:00): 48, pid=1",
        "I0102 03:04:05.6 1 health.go:1] XidCriticalError: Xid=48 on Device=GPU-1; marking it as unhealthy.",
    ],
    Reason.MIG_NOT_CONFIGURED: ["error: device 0 has MIG mode enabled but no MIG devices"],
    Reason.HOST_OUT_OF_MEMORY: [
        "OOMKilled: exit code 137",
        "Killed",
        "  what():  std::bad_alloc",
        "Memory cgroup out of memory: Killed process 7 (trtexec)",
    ],
    Reason.SHARED_MEMORY_TOO_SMALL: ["OSError: cannot grow /dev/shm/region: No space left on device"],
    Reason.DISK_FULL: [
        "ErrImagePull: failed to extract layer: no space left on device",
        "Evicted: The node was low on resource: ephemeral-storage.",
    ],
    Reason.RUNTIME_BROKEN: ["ImportError: libnvinfer.so.10: cannot open shared object file"],
    Reason.IMAGE_PULL_FAILED: ['ImagePullBackOff: Back-off pulling image "example.com/triton:1"'],
    Reason.UNSCHEDULABLE: [
        "Unschedulable: 0/3 nodes are available: 3 Insufficient nvidia.com/gpu.",
        "UnexpectedAdmissionError: Allocate failed due to no healthy devices present",
    ],
    Reason.POD_EVICTED: ["Evicted: The node had condition: [PIDPressure]."],
    Reason.POD_REJECTED: [
        'FailedCreate: pods "net-1" is forbidden: exceeded quota: gpus',
        'CreateContainerConfigError: secret "token" not found',
    ],
    Reason.VOLUME_MOUNT_FAILED: ['FailedMount: MountVolume.SetUp failed for volume "engine"'],
    Reason.UNKNOWN: [
        MODULE_ERROR,
        "KeyError: 'logits'",
        "Segmentation fault (core dumped)",
        "[E] Error Code 2: Internal Error (Assertion engine != nullptr failed. )",
        "cuLaunchKernel failed with CUDA error 1 (CUDA_ERROR_INVALID_VALUE: invalid argument)",
    ],
}


@pytest.mark.parametrize(("reason", "line"), [(reason, line) for reason in LINES for line in LINES[reason]])
def test_one_line_names_its_reason(reason: Reason, line: str) -> None:
    diagnosis = diagnose(["[I] starting", line, "[I] stopping"])
    assert diagnosis is not None
    assert diagnosis.reason is reason
    assert len(diagnosis.evidence) == 1
    assert diagnosis.evidence[0] in line


@pytest.mark.parametrize(
    ("reason", "lines"),
    [
        (Reason.WORKSPACE_TOO_SMALL, [SKIPPED_TACTIC, NO_IMPLEMENTATION]),
        (
            Reason.WORKSPACE_TOO_SMALL,
            [SKIPPED_TACTIC, NO_IMPLEMENTATION, "ERROR: opt.cpp (1) - OutOfMemory Error in computeCosts: 0"],
        ),
        (Reason.GPU_OUT_OF_MEMORY, [DEVICE_SHORTAGE, SKIPPED_TACTIC, NO_IMPLEMENTATION]),
        (Reason.ILLEGAL_MEMORY_ACCESS, [SKIPPED_TACTIC, FAULT, OUT_OF_MEMORY, NO_IMPLEMENTATION]),
        (Reason.GPU_OUT_OF_MEMORY, [OUT_OF_MEMORY, FAULT]),
        (Reason.BUILDER_INTERNAL_ERROR, [SKIPPED_TACTIC, BUILT, NO_IMPLEMENTATION]),
        (Reason.UNKNOWN, [DEVICE_SHORTAGE, SKIPPED_TACTIC, "KeyError: 'logits'"]),
        (Reason.DRIVER_NOT_VISIBLE, [OLD_DRIVER, "WARNING: The NVIDIA Driver was not detected."]),
        (Reason.MIXED_GPUS, ["I0102 03:04:05.6 1 tensorrt.cc:1] net_0 (GPU device 1)", MODULE_ERROR]),
        (Reason.UNSUPPORTED_OPERATOR, [NO_PLUGIN, "[E] Failed to parse onnx file"]),
        (Reason.GPU_OUT_OF_MEMORY, [OUT_OF_MEMORY, FAILED, BUILT, PASSED]),
        (Reason.ENGINE_WRONG_SM, [PASSED, *LINES[Reason.ENGINE_WRONG_SM]]),
        (Reason.HOST_OUT_OF_MEMORY, ["  Reason:  CrashLoopBackOff", "  Reason:  OOMKilled"]),
        (Reason.ENGINE_NOT_VERIFIED, [FAULT, "Message: enginefleet: EngineNotVerified: GPU-1 is new"]),
        (Reason.GPU_OUT_OF_MEMORY, [OUT_OF_MEMORY, "enginefleet: Unknown: the builder returned nothing"]),
    ],
)
def test_the_cause_wins_over_its_symptoms(reason: Reason, lines: list[str]) -> None:
    diagnosis = diagnose(lines)
    assert diagnosis is not None
    assert diagnosis.reason is reason


HEALTHY_POD = """
Name:         out-of-memory-error-1
Tolerations:  node.kubernetes.io/unschedulable:NoSchedule op=Exists
Environment:
  LOG_LEVEL:  ERROR
Events:
  Warning  FailedScheduling  9m  default-scheduler  0/2 nodes are available: 2 Insufficient nvidia.com/gpu.
  Normal   Scheduled         8m  default-scheduler  Successfully assigned default/net to node-a
  Warning  FailedMount       8m  kubelet            MountVolume.SetUp failed for volume "engine"
  Normal   Started           7m  kubelet            Started container triton
"""


@pytest.mark.parametrize(
    "log",
    [
        "",
        HEALTHY_POD,
        "[[cuInit()=804]]\nSee https://docs.nvidia.com/deploy/cuda-compatibility/ for details.",
        f"{DEVICE_SHORTAGE}\n{SKIPPED_TACTIC}",
        f"{OUT_OF_MEMORY}\n{BUILT}",
        f"{NO_PLUGIN}\n[I] [TRT] Successfully created plugin: Warp",
        f"[E] Error Code 3: API Usage Error (odd)\n{PASSED}",
        "[I] [TRT] No importer registered for op: Warp. Attempting to import as plugin.",
        "[W] [TRT] Skipping tactic 0x1 due to exception Cuda Runtime (out of memory)",
        "[W] [TRT] Skipping tactic 0x1 due to Myelin error: autotuning: CUDA error 2 allocating a buffer",
        "W0102 03:04:05.6 1 memory.cc:1] Failed to allocate CUDA memory, falling back to pinned memory",
        "[I] Error Metrics: logits\n[I] PASSED | Difference is within tolerance",
        "[I] the prompt asks what an illegal memory access is",
        "[TensorRT-LLM][INFO] [json.exception.type_error.302] type must be string",
    ],
)
def test_a_healthy_log_has_no_diagnosis(log: str) -> None:
    assert diagnose_text(log) is None


def test_unknown_shows_the_first_real_error() -> None:
    diagnosis = diagnose(["[W] slow", "Traceback (most recent call last):", "KeyError: 'x'", "[E] giving up"])
    assert diagnosis is not None
    assert diagnosis.evidence == ("KeyError: 'x'", "[E] giving up")


@pytest.mark.parametrize(
    ("lines", "reason", "evidence"),
    [
        ([], Reason.UNKNOWN, ()),
        (["[I] parsing", "[I] timing"], Reason.UNKNOWN, ("[I] timing",)),
        ([DEVICE_SHORTAGE], Reason.GPU_OUT_OF_MEMORY, (DEVICE_SHORTAGE,)),
    ],
)
def test_a_known_failure_always_has_a_diagnosis(lines: list[str], reason: Reason, evidence: tuple[str, ...]) -> None:
    diagnosis = diagnose(lines, failed=True)
    assert diagnosis is not None
    assert diagnosis.reason == reason
    assert diagnosis.evidence == evidence
