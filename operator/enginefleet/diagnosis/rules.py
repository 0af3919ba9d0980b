"""What a log must say for each reason, with root causes above their symptoms: the first rule that holds wins.

`phrases.py` describes the phrases. To cover a new wording, add it to the rule of its kind.
"""

from dataclasses import dataclass

from enginefleet.diagnosis import outcomes
from enginefleet.diagnosis.phrases import Sign
from enginefleet.diagnosis.reasons import Reason


@dataclass(frozen=True, eq=False)
class Rule:
    reason: Reason
    sign: Sign
    # Healthy runs print it too: it explains a failure, but does not prove one.
    hint: bool = False
    # It holds only if the log also shows this.
    given: Sign | None = None
    # A later line with this sign shows that the trouble passed.
    healed_by: Sign | None = None
    # It ranks with the rule above: either can cause the other, so the earlier in the log wins.
    ties_with_previous: bool = False


_NO_IMPLEMENTATION = Sign("could not find any implementation")
_BUILD_FAILED = Sign(
    "could not find any implementation",
    "engine (building failed|could not be created)",
    "building engine failed",
    "failed (building|to build)",
    "assertion (engine|engineptr) nullptr failed",
)
_SECOND_GPU = Sign("(gpu device|on gpu|on device) (1|2|3|4|5|6|7)")
_PARSE_FAILED = Sign("failed to parse onnx", "parsing model failed", "while parsing node number")
_SKIPPED = ["tactic ... due to", "falling back"]


def _cuda_code(codes: str) -> str:
    """The ways in which CUDA's callers print a bare error number."""
    return (
        "(cuda error|cuda error code|cuda failure|cuda initialization failure with error"
        f"|cuinit 0 returned|cuinit|capable devices return status) ({codes})"
    )


RULES = (
    # Broken hardware explains anything else.
    Rule(
        Reason.GPU_LOST,
        Sign(
            "gpu is lost",
            "(nvml_|)error_gpu_is_lost",
            "nvmlerror_gpuislost",
            "fallen off the bus",
            "unable to determine the device handle for",
            "xid 79",
        ),
    ),
    Rule(
        Reason.GPU_XID,
        Sign(
            "nvrm xid",
            "xidcriticalerror",
            "xid ... (unhealthy|on device)",
            "uncorrectable (ecc|nvlink) error (encountered|detected)",
            "cuda_error_ecc_uncorrectable",
            "cudaerroreccuncorrectable",
            "gpu requires reset",
        ),
    ),
    # An engine or a model that was refused for a stated reason.
    Rule(
        Reason.ENGINE_WRONG_SM,
        Sign(
            "(generated|built) on an incompatible device",
            "expecting compute ... got compute",
            "no compatible device was found for instantiating tensorrt engine",
        ),
    ),
    Rule(
        Reason.MIXED_GPUS,
        # SM 0 is no GPU: that is a fault inside the builder.
        Sign("compiled assuming that device ... was sm", unless=["is sm 0"]),
    ),
    Rule(Reason.MIXED_GPUS, Sign("cuda error (209|300) loading a module"), given=_SECOND_GPU),
    Rule(
        Reason.ENGINE_VERSION_MISMATCH,
        Sign(
            "not compatible with this version of tensorrt",
            "expecting library version",
            "version tag does not match",
            "serialized engine version",
            "incompatible serialization version",
            "(stdversionread|safeversionread) ... failed",
            "platform (specific|) tag mismatch",
            "kplan_magic_tag",  # what 8.6 says of an older plan
            "engine ... (built|created) with (a different|a newer|an older) version of tensorrt",
            "program was serialized for a different torch-tensorrt",
            unless=["got 0 0 0"],
        ),
    ),
    Rule(
        Reason.GIT_LFS_POINTER,
        Sign(
            "modelproto has no field named version",
            "git-lfs github com spec",
            "(is|be|like) a (git-lfs|git lfs|lfs) pointer",
            "without having git-lfs installed",
            "invalid load key v",
        ),
    ),
    Rule(
        Reason.MODEL_TOO_LARGE,
        Sign("(exceeds|exceeded) maximum protobuf size", "protobuf ... larger than 2gb", unless=["warning"]),
    ),
    Rule(
        Reason.UNSAFE_EXTERNAL_DATA,
        Sign(
            "points outside the directory",
            "relative paths to parent ... not allowed",
            "should be a relative path but it is an absolute path",
            "external data path ... escapes",
        ),
    ),
    Rule(
        Reason.MISSING_EXTERNAL_DATA,
        Sign(
            "(weightscontext|onnx2trt_utils|importerutils) cpp ... failed to open file",
            "failed to open file ... (onnx data|onnx_data|weight|weights|bias)",
            "data of tensorproto ... should be stored in",
            "failed to read weights from external file",
            "external (data|weights|initializer) ... (not found|does not exist|no such file|out of bounds)",
            "(no such file or directory|cannot get file size|getfilelength) ... (onnx data|onnx_data)",
            "(onnx data|onnx_data) ... (no such file or directory|cannot find the file)",
            "model_path must not be empty",
            "deserialize tensor ... (no such file|cannot find the file)",
        ),
    ),
    Rule(
        Reason.MISSING_EXTERNAL_DATA,
        Sign("failed to open file"),
        hint=True,
        given=Sign("failed to import initializer", "convertonnxweights"),
    ),
    Rule(
        Reason.CORRUPT_ONNX,
        Sign(
            "error parsing text-format ... modelproto",
            "protobuf parsing failed",
            "invalid_protobuf",
            "decodeerror ... (error parsing message|truncated message|wire type|wire format)",
            "error parsing message with type onnx",
            "unable to parse proto from",
            "model_deserialize_failed",
            "modelproto does not have a graph",
            "no graph was found in the protobuf",
            "does not have an ir_version set",
        ),
    ),
    Rule(
        Reason.MISSING_PLUGIN,
        Sign(
            "cannot deserialize plugin",
            "iplugincreator not found in plugin registry",
            "serialized engine contains plugin but no plugin factory",
        ),
    ),
    Rule(
        Reason.UNSUPPORTED_DATA_TYPE,
        Sign(
            "unsupported (onnx|) (data type|datatype)",
            "found unsupported (datatype|input type)",
            "failed to convert onnx (date|data) type",
            "unsupported_node_datatype",
            unless=["warning", "(w trt|trt w)"],
        ),
    ),
    Rule(
        Reason.UNSUPPORTED_OPERATOR,
        Sign(
            "plugin not found are the plugin name",
            "(import|check)fallbackpluginimporter",
            "no (importer|checker) registered for op",
            "unsupported_node(|_attr|_input|_shape|_dynamic)",
            "(unsupported|unknown) (onnx|) (operator|op type)",
            "(operator|op) ... (is not supported|is unsupported) (by|in) (tensorrt|tensorrt-rtx)",
            "(plugins are|plugin is) not supported",
            "no op registered for",
            "is not a registered function op",
            "unsupportedoperator(error|exception)",
            "exporting the operator ... is not supported",
            "not_implemented could not find an implementation for",
            "no converter registered for op",
            "^ 8 assertion failed",
            "this version of tensorrt (does not support|only supports)",
            unless=["attempting to (import|check) as plugin", "warning", "(w trt|trt w)"],
        ),
    ),
    Rule(
        Reason.UNSUPPORTED_OPERATOR,
        Sign("no (importer|checker) registered for op", "(could not|cannot) find plugin"),
        hint=True,
        given=_PARSE_FAILED,
        healed_by=Sign("successfully created plugin"),
    ),
    Rule(
        Reason.MISSING_OPTIMIZATION_PROFILE,
        Sign(
            "no optimization profile(|s) (has|have) been defined",
            "missing dimensions in profile",
            "profile is missing values for shape",
            "dynamic shape inputs ... (no profile|associated profiles)",
            "have no associated shape profiles",
        ),
    ),
    Rule(
        Reason.INVALID_PROFILE,
        Sign(
            "in profile ... does not match network definition",
            "number of dimensions is ... but profile",
            "profile ... but tensor has",
            "profiles must satisfy min opt max",
            "kopt values for profile ... violate shape constraints",
            "static model does not take explicit shapes",
            "cannot find input tensor with name",
        ),
    ),
    Rule(
        Reason.TOKEN_LIMIT_EXCEEDED,
        Sign(
            "(prompt|input|sequence|context) length ... (exceeds|exceed|must be less than|is greater than)",
            "(exceeds|exceed|exceeded) (the|) (max_num_tokens|max_input_len|max_seq_len)",
            "exceeds (the|) maximum (input|sequence|context) length",
            "maximum context length is",
            "assertion failed ... (max_num_tokens|mmaxcontextlength|maxinputlen|max_input_len)",
            "number of (context|) tokens ... (exceeds|should be less than)",
            "longer than the maximum model length",
            unless=["warning", "trt-llm w"],
        ),
    ),
    Rule(
        Reason.TRITON_CONFIG_MISMATCH,
        Sign(
            "but the model configuration specifies",
            "configuration specified max-batch",
            "only supports max-batch",
            "configuration maximum batch size",
            "for the model to support batching",
            "(unexpected|invalid) (datatype|data type) ... expecting",
            "unexpected inference (input|output) ... allowed (inputs|outputs) are",
            "configuration expects ... model provides",
            "model configuration (specified|specifies) invalid shape",
            "configuration expects datatype",
            "failed to load ... not found (input|output) ... not found for",
            "expected configuration for (input|output)",
            "failed to specify the dimensions of all input bindings",
            "autofill failed for model",
            "model configuration ... (must specify|must be specified|incorrectly specifies)",
            "model (input|output) must specify",
            "error parsing text-format inference modelconfig",
            "failed to read text proto from",
            "directory name must equal model name",
            "(model does not|engine does not) support batching",
            "ensemble ... inconsistent (shape|data type)",
            "inference input ... data-type is ... expects",
        ),
    ),
    Rule(
        Reason.SHAPE_OUTSIDE_PROFILE,
        Sign(
            "satisfy any optimization profile(|s)",
            "satisfyprofile",
            "(profilemaxdims|profilemindims)",
            "exceed min max range",
            "static dimension mismatch",
            "(setbindingdimensions|setinputshape) ... enginedims",
            "batchsize ... getmaxbatchsize",
            "request specifies invalid shape",
            "model expected the shape of dimension",
            "inference request batch-size must be",
            "unexpected shape for input",
            "engine supports min opt max",
            "tensor ... has invalid shape ... expected",
            "(outside|out) of (the|) (optimization|) profile",
            "failed to (find|match) any ... optimization profile",
            "no valid profile found",
            "input size ... (not equal to|greater than) max model size",
        ),
    ),
    # A GPU or a driver that cannot do the work. No driver at all also gives the old driver's error 35.
    Rule(
        Reason.UNSUPPORTED_SM,
        Sign(
            "unsupported sm",
            "sm ... is not supported by this tensorrt",
            "no kernel image is available",
            "cuda_error_no_binary_for_gpu",
            "cudaerrornokernelimagefordevice",
            "with cuda capability ... is not compatible",
            "(unsupported|not supported ... for) (gpu architecture|compute capability)",
            "which is not (yet|) supported (in|by) this (version of the|) container",
            "no supported gpu s detected",
            "minimum (required|supported) (cuda|) compute (capability|compatibility)",
            unless=["warning fall back", "tactic ... due to"],
        ),
        healed_by=outcomes.ENGINE_BUILT,
    ),
    Rule(Reason.MIG_NOT_CONFIGURED, Sign("(migenabled true|mig ... enabled) ... no mig (devices|instances)")),
    Rule(
        Reason.DRIVER_NOT_VISIBLE,
        Sign(
            "nvidia driver was not detected",
            "found no nvidia driver",
            "(libcuda|libnvidia-ml) so ... (cannot open shared object|no such file)",
            "(find|load|open) (libcuda|libnvidia-ml) so",
            "driver (is|) not loaded",
            "(could not load nvml library|nvml shared library not found)",
            "nvmlerror_(librarynotfound|drivernotloaded)",
            "(nvml_|)error_(library_not_found|driver_not_loaded)",
            "communicate with the nvidia driver",
            "could not select device driver",
            "no runtime for nvidia is configured",
            "unknown or invalid runtime name nvidia",
            "unresolvable cdi devices",
            "nvidia-smi (command not found|not found|executable file not found)",
            "(cuda_error_stub_library|driver is a stub library)",
            "incompatible (platform|strategy) detected",
            _cuda_code("34"),
        ),
    ),
    Rule(
        Reason.DRIVER_TOO_OLD,
        Sign(
            "driver version is insufficient",
            "(cudaerrorinsufficientdriver|cuda_error_insufficient_driver)",
            "container was built for nvidia driver release",
            "compatibility mode is unavailable",
            "forward compatibility was attempted",
            "cuda_error_compat_not_supported_on_device",
            "unsatisfied condition cuda",
            "driver on your system is too old",
            "ptx was compiled with an unsupported toolchain",
            "cuda_error_unsupported_ptx_version",
            "requires a newer (cuda|) driver",
            "not supported in the installed cuda driver",
            _cuda_code("35|36|222|804"),
        ),
        healed_by=outcomes.COMPATIBILITY_MODE,
    ),
    Rule(
        Reason.NVML_INIT_FAILURE,
        Sign(
            "failed to (initialize|init) nvml",
            "nvml (init|initialization) failed",
            "driver library version mismatch",
            "nvrm api mismatch",
            "nvml rm version mismatch",
            "rminitadapter failed",
            "nvidia-container-cli ... (nvml error|driver error|driver rpc error|cuda error)",
            "nvmlerror_(unknown|librmversionmismatch|nopermission|uninitialized)",
            "unsupported display driver cuda driver combination",
            "cuda_error_system_driver_mismatch",
            "cuinit ... (cuda_error_unknown|999)",
            "cuda initialization failure with error 999",
            _cuda_code("803"),
            unless=["userwarning"],
        ),
        healed_by=outcomes.COMPATIBILITY_MODE,
    ),
    Rule(
        Reason.DRIVER_NOT_VISIBLE,
        Sign(
            "no cuda-capable device is detected",
            "(cuda_error_no_device|cudaerrornodevice)",
            "no cuda gpus are available",
            "but no gpus are available",
            "^ no devices (were|) found",
            _cuda_code("100"),
        ),
    ),
    Rule(
        Reason.MEMORY_POOLS_UNSUPPORTED,
        Sign(
            "(cudadevicegetdefaultmempool|cudamallocasync|cudamempoolcreate|cudamempoolsetattribute"
            "|cudadevicegetmempool|cudamallocfrompoolasync|cumemallocasync|cumempoolcreate"
            "|cudevicegetdefaultmempool|cumemgetallocationgranularity|mallocasync)"
            " ... (not supported|cudaerrornotsupported|cuda_error_not_supported|801)",
            "(not supported|cudaerrornotsupported|801) ... (cudamallocasync|cudamempoolcreate)",
            "(memory pools|stream-ordered allocation) (are|is|) not supported",
            "does not support (cuda|) memory pools",
            unless=_SKIPPED,
        ),
    ),
    # Exhausted resources, and the CUDA faults that look like them afterwards.
    Rule(
        Reason.SHARED_MEMORY_TOO_SMALL,
        Sign(
            "failed to increase the shared memory pool",
            "unable to initialize shared memory key",
            "use --shm-size flag",
            "interprocess bad_alloc",
            "(failed to extend|error while creating shared memory segment) dev shm",
            "(dev shm|shared memory|shm_open|posix_fallocate) ... no space left",
            "no space left ... dev shm",
            "(insufficient|out of) shared memory",
            "not enough space ... dev shm",
            unless=_SKIPPED,
        ),
    ),
    Rule(
        Reason.DISK_FULL,
        Sign(
            "no space left on device",
            "enospc",
            "disk quota exceeded",
            "not enough space on the disk",
            "low on resource ephemeral-storage",
            "ephemeral (local|) storage usage exceeds",
            "exceeded its local ephemeral storage limit",
            "usage of emptydir volume ... exceeds",
            "node had condition diskpressure",
            unless=["inotify(|_add_watch)"],
        ),
    ),
    Rule(
        Reason.HOST_OUT_OF_MEMORY,
        Sign(
            "oomkilled",
            "(oom-kill|oom_kill|oomkilling|systemoom|invoked oom-killer)",
            "out of memory (kill|killed) process",
            "memory cgroup out of memory",
            "low on resource memory",
            unless=["oomkilled false", "oom_kill 0"],
        ),
    ),
    Rule(
        Reason.ILLEGAL_MEMORY_ACCESS,
        Sign(
            "illegal memory access",
            "illegal instruction was encountered",
            "misaligned address",
            "unspecified launch failure",
            "device-side assert triggered",
            "cuda_error_(illegal_address|illegal_instruction|misaligned_address|launch_failed)",
            "cudaerror(illegaladdress|illegalinstruction|misalignedaddress|launchfailure)",
            _cuda_code("700|715|716|719"),
        ),
    ),
    Rule(
        Reason.GPU_OUT_OF_MEMORY,
        Sign(
            "(cuda|gpu|cudamalloc|cudamallocasync|cumemalloc|cumemcreate|myelin) ... out of memory",
            "(cuda_error_out_of_memory|cudaerrormemoryallocation|cnmem_status_out_of_memory)",
            "(cublas|cudnn)_status_alloc_failed",
            "outofmemory(|error)",
            "(error|failed|failure) out of memory",
            "oom when allocating tensor",
            "(bfc_arena|bfcarena) ... failed to allocate memory",
            "(failed|unable) to allocate (cuda|gpu|device) memory",
            "out of (gpu|device) memory",
            _cuda_code("2"),
            # TensorRT 7 says "OutOfMemory Error in computeCosts" whenever it finds no tactic.
            unless=[*_SKIPPED, "pinned", "cudahostalloc", "cudamallochost", "error in computecosts"],
        ),
        healed_by=outcomes.ENGINE_BUILT,
        ties_with_previous=True,
    ),
    Rule(
        Reason.HOST_OUT_OF_MEMORY,
        Sign(
            "std bad_alloc",
            "^ memoryerror",
            "_arraymemoryerror",
            "cannot allocate memory",
            "(failed|unable) to allocate (host|cpu) memory",
            "defaultcpuallocator ... (allocate memory|not enough memory)",
            "(cudahostalloc|cudamallochost) ... out of memory",
            "^ killed $",
            "line ... killed",
            "killed (python|python3|trtexec|tritonserver|trtllm-build)",
            "(exited on|killed by|terminated by|terminated with) signal 9",
            "died with signals sigkill",
            unless=[*_SKIPPED, "static tls block"],
        ),
    ),
    Rule(
        Reason.ENGINE_WRITE_FAILED,
        Sign(
            "saving engine to file failed",
            "(failed|unable) to (save|write) (the|) (serialized|) (engine|plan)",
            "cannot (write|save) (to|) (the|) engine",
            "cannot open engine file ... (write|writing)",
            "(permissionerror|read-only file system) ... (engine|plan|trt) $",
        ),
    ),
    Rule(
        Reason.ENGINE_CORRUPT,
        Sign(
            "size specified in header does not match",
            "magic tag does not match",
            "(magictag|magictagread|sizeread|kexpected_magic_tag) ... failed",
            "(crc-32 checksum|checksum) does not match value in archive",
            "expecting library version ... got 0 0 0",
            "cannot deserialize with an empty memory buffer",
            "deserializecudaengine ... (blob nullptr|size 0)",
            "serialization assertion ... (header size|blobsize|plansize|mend)",
            "(engine|plan) (file|) (is|may be) (corrupt|corrupted|truncated|empty)",
        ),
    ),
    Rule(
        Reason.MISSING_PLUGIN,
        Sign("(could not|cannot) find plugin", "(could not|failed to|unable to) load plugin library"),
        healed_by=Sign("successfully created plugin", "engine (generation completed|built) in"),
    ),
    # Why the builder found no tactic. It drops some for these causes in most healthy builds.
    Rule(
        Reason.WORKSPACE_TOO_SMALL,
        Sign(
            "could not find any implementation ... insufficient workspace",
            "requires ... scratch space but only",
        ),
    ),
    Rule(
        Reason.WORKSPACE_TOO_SMALL,
        Sign(
            "exceeded mem budget",
            "workspace (size|) is (too small|not sufficient|insufficient)",
        ),
        hint=True,
        given=_BUILD_FAILED,
        healed_by=outcomes.ENGINE_BUILT,
    ),
    Rule(
        Reason.GPU_OUT_OF_MEMORY,
        Sign("requested amount of (gpu|) memory ... could not be allocated"),
        hint=True,
        healed_by=outcomes.ENGINE_BUILT,
    ),
    Rule(
        Reason.GPU_OUT_OF_MEMORY,
        Sign(
            "gpu memory allocation (error|failed)",
            "device memory is insufficient",
            "user allocator error",
            "tactic ... (outofmemory|out of memory|oom error|cuda error 2)",
        ),
        hint=True,
        given=_BUILD_FAILED,
        healed_by=outcomes.ENGINE_BUILT,
    ),
    Rule(
        Reason.WORKSPACE_TOO_SMALL,
        Sign(
            "tactic ... due to (insufficient|insuficient) (memory|workspace)",
            "do not have sufficient workspace",
            "try increasing the workspace",
            "insufficient workspace",
            "scratch requested ... available",
        ),
        hint=True,
        given=_NO_IMPLEMENTATION,
        healed_by=outcomes.ENGINE_BUILT,
    ),
    Rule(
        Reason.ACCURACY_LOSS,
        Sign(
            "(nan|inf) detected",
            "difference exceeds tolerance",
            "failed mismatched outputs",
            "errors detected in output",
            "output validation failed",
            "not equal to tolerance",
            "tensor-likes are not close",
            "output(|s) contain(|s) (nan|inf)",
            unless=["no (nan|inf) detected"],
        ),
    ),
    Rule(
        Reason.RUNTIME_BROKEN,
        Sign(
            "no module named tensorrt(|_bindings|_libs)",
            "(libnvinfer|libnvonnxparser|libnvinfer_plugin) so ... cannot open shared object",
            "unable to load library libnvinfer_builder_resource",
            "tritonserver (command not found|executable file not found)",
            "unable to find (backend library for backend tensorrt|libtriton_tensorrt)",
            unless=["dso_loader", "warning"],  # TensorFlow looks for TensorRT whenever it starts
        ),
    ),
    Rule(
        Reason.BUILDER_INTERNAL_ERROR,
        Sign(
            "myelincheckexception",
            "myelinversionmismatch",
            "nvrtc (compilation failure|error)",
            "myelin ... assertion",
            "(builder|myelinbuilder|codegenerator|buildserializednetwork) ... (myelin error|code 1 myelin)",
            "(buildserializednetwork|buildserializednetworktostream|buildenginewithconfig|optimizer|builder)"
            " ... error code (1|2) internal error",
            "error code 2 internal error assertion",
            "assertion error in",
            "(e|error) ... skipping tactic ... due to exception",
            "could not find any (implementation|supported formats)",
            unless=[
                "assertion (engine|engineptr) nullptr failed",  # ends every failed build of TensorRT 8
                "(deserialize|deserializeengine|deserializecudaengine|enqueue|enqueuev3|execute) ... code 2",
                "(w trt|trt w|v trt|trt v|warning)",
            ],
        ),
        healed_by=outcomes.ENGINE_BUILT,
    ),
    # Downloads and Kubernetes, once nothing more specific was found in their messages.
    Rule(
        Reason.IMAGE_PULL_FAILED,
        Sign(
            "(imagepullbackoff|errimagepull|errimageneverpull|invalidimagename)",
            "(failed to pull|back-off pulling) image",
        ),
        healed_by=outcomes.IMAGE_PULLED,
    ),
    Rule(Reason.SOURCE_UNAUTHORIZED, Sign("gatedrepoerror", "(401|403) client error", "http error (401|403)")),
    Rule(
        Reason.SOURCE_NOT_FOUND,
        Sign("(repository|entry|revision)notfounderror", "404 client error", "http error 404"),
    ),
    Rule(Reason.SOURCE_UNAVAILABLE, Sign("incompleteread", "chunkedencodingerror", unless=["retrying"])),
    Rule(
        Reason.POD_EVICTED,
        Sign("^ (evicted|preempted)", "(reason|warning) evicted", "preempted by", "node was low on resource"),
    ),
    Rule(
        Reason.POD_REJECTED,
        Sign(
            "failedcreate",
            "createcontainerconfigerror",
            "is forbidden ... (exceeded quota|failed quota|violates podsecurity|serviceaccount|runtimeclass)",
        ),
    ),
    Rule(
        Reason.VOLUME_MOUNT_FAILED,
        Sign("(failedmount|failedattachvolume)", "mountvolume setup failed", "unable to attach or mount"),
        healed_by=outcomes.CONTAINER_STARTED,
    ),
    Rule(
        Reason.UNSCHEDULABLE,
        Sign(
            "^ unschedulable",
            "reason unschedulable",
            "failedscheduling",
            "0 ... nodes are available",
            unless=["^ unschedulable (true|false) $"],  # a field of `kubectl describe node`
        ),
        healed_by=outcomes.POD_SCHEDULED,
    ),
    Rule(
        Reason.UNSCHEDULABLE,
        Sign("unexpectedadmissionerror", "requested number of devices unavailable", "outofnvidia com gpu"),
    ),
    # Guesses from how a process ended.
    Rule(Reason.CORRUPT_ONNX, Sign("modelimporter cpp ... failed to parse onnx model from file")),
    Rule(Reason.SHARED_MEMORY_TOO_SMALL, Sign("^ bus error", "signal 7 (received|bus error)")),
    Rule(Reason.GPU_OUT_OF_MEMORY, Sign("out of memory", unless=[*_SKIPPED, "(avoid|prevent|if)"]), hint=True),
)
