"""Rules for what Triton, its backends, TensorRT-LLM and their clients say about a configuration or a request."""

from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import NOT_PERMITTED, DiagnosisRule

_LOAD_FAILED = [
    "failed to load",
    "poll failed",
    "unavailable (invalid argument|internal|not found)",
    "creating instance",
]

REFUSED = (
    DiagnosisRule(
        Reason.PORT_IN_USE,
        LinePattern(
            "(address|socket ...) already in use",
            "eaddrinuse",
            "port is already (allocated|in use)",
            "only one usage of each socket address",
            unless=["(cni|ipam|veth|bridge)"],  # a pod's IP address
        ),
    ),
    DiagnosisRule(
        Reason.PARALLELISM_MISMATCH,
        LinePattern(
            "(mpisize|worldsize|world_size|getsize) ... tp pp",
            "engine world size ... runtime world size",
            "(world_size|worldsize|world size) ... (must|should|expected to) (be|) (equal|match|the same)",
            "assertion failed ... (tensorparallelism|pipelineparallelism|gettensorparallelism|getpipelineparallelism)",
            "(tensor|pipeline) parallelism (mismatch|does not match)",
            "(divisible by|multiple of) (the|) (tp_size|tp size|tensor parallel size|tensor_parallel_size)",
            "assert ... (num_attention_heads|num_heads|num_kv_heads|n_head) ... (tp_size|tensor_parallel) 0",
            "assert ... (tp_size|pp_size) ... world_size",
            "(duplicate gpu detected|multiple ranks are using the same gpu)",
            "(invalid rank requested|rank should be an integer between)",
            "number of (gpus|device ids) ... (must be at least|greater than gpus per node)",
            "not enough slots available",
            "tp has to be either",
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.MESSAGE_TOO_LARGE,
        LinePattern(
            "message larger than max",
            "message exceeds maximum size",
            "exception serializing (request|response)",  # all that gRPC's Python client says above 2 GiB
            "(message|frame) (size|) (too large|too big)",
            "exceeds grpc s byte size limit",
            "(modelinferrequest|modelinferresponse) ... maximum protobuf size",
            "(request entity|payload|content) too large",
            "client intended to send too large body",
            "exceeds the maximum allowed (value|input size|data size)",
        ),
    ),
    DiagnosisRule(
        Reason.TOKEN_LIMIT_EXCEEDED,
        LinePattern(
            "(prompt|input|sequence|context) length ... (exceeds|exceed|must be less than|is greater than)",
            "(exceeds|exceed|exceeded|larger than) (the|) (max_num_tokens|max_input_len|max_seq_len)",
            "exceeds (the|) maximum (input|sequence|context) length",
            "maximum context length is",
            "assertion failed ... (max_num_tokens|mmaxcontextlength|maxinputlen|max_input_len)",
            "number of (context|) tokens ... (exceeds|should be less than)",
            "longer than the maximum model length",
            "should be less equal than max_seq_len",
            unless=["warning", "trt-llm w"],
        ),
    ),
    DiagnosisRule(
        Reason.TRITON_CONFIG_INVALID,
        LinePattern(
            "error parsing text-format ... modelconfig", "failed to read text proto from", "invalid config override"
        ),
    ),
    # The same words, while a model loads, blame its configuration.
    DiagnosisRule(
        Reason.INVALID_REQUEST,
        LinePattern(
            "inference input ... data-type is ... expects",
            "expected ... inputs but got",
            "expected number of inputs between",
            "(input byte size mismatch|unexpected total byte size|unexpected additional input data)",
            "unexpected (size|shape) for (input|request json)",
            "batch size does not match other inputs",
            "has no shape but model requires batch dimension",
            "all input dimensions should be specified for input",
            "unexpected inference (input|output) ... for model",
            "(incomplete string length indicator|unexpected number of string elements|string elements for inference)",
            "input ... (already exists|does not exist) in request",
            "raw (request|input) ... (must|can not|can t)",
            "(invalid model version specified|failed to get model version from specified version string)",
            "failed to parse the request json",
            "(unable|failed) to parse (data|shape|datatype|inputs)",
            "attempt to access (json|non-existing object member)",
            "shape does not match true shape",
            "data via json is not supported",
            "invalid datatype for input",
            "(inference header size should be|must specify valid infer-header-content-length)",
            "(invalid value type for ... parameter|contents field must not be specified|unable to find data for input)",
            "explicit (model|) load unload ... not (allowed|currently supported)",
            "t support models with decoupled transaction policy",
            "must specify (the start flag|a non-zero or non-empty correlation id|batch-size 1 due to)",
            "(unable to find|invalid offset ...) (system|cuda|) shared memory region",
            "shared memory region ... already in manager",
            "got unexpected (datatype|numpy array shape)",
            "trying to connect an http1 x server",
            "url should not include the scheme",
            "invalid bytes tensor data",
            "(unable to find shape values for shape input|mismatch between the ... of shape values)",
            "correlation id must be integer or string",
            unless=_LOAD_FAILED,
        ),
    ),
    DiagnosisRule(
        Reason.TRITON_CONFIG_MISMATCH,
        LinePattern(
            "but the model configuration (specifies|doesn t)",
            "configuration specified (max-batch|invalid profile)",
            "only supports max-batch",
            "configuration maximum batch size",
            "for the model to support (batching|ragged input)",
            "(unexpected|invalid) (datatype|data type) ... expecting",
            "unexpected inference (input|output) ... allowed (inputs|outputs) are",
            "configuration expects ... model provides",
            "model configuration (specified|specifies) invalid shape",
            "doesn t match model configuration shape",
            "configuration expects datatype",
            "(failed to load|unavailable) ... (input|output) ... not found for",
            "expected configuration for (input|output)",
            "is expected to be an (input|output) in model for",
            "does not map to an input or output tensor",
            "is incorrectly (marked|specified) as a shape tensor",
            "is_non_linear_format_io is incorrectly set",
            "can not set the specified optimization profile",
            "failed to specify the dimensions of all input (bindings|tensors)",
            "model configuration ... (must specify|must be specified|incorrectly specifies)",
            "model (input|output) (must specify|dimension must be|cannot have empty reshape|has different size)",
            "(model does not|engine does not) support batching",
            "unexpected platform (type|and backend pair)",
            "batching preferred (batch|) size must be",
            "instance group ... (has kind ... but specifies|specifies invalid profile)",
            "max_batch_size must be non-negative",
            "(dimension|dimensions) must be integer ... variable-size dimension",
            "(different size|variable-size dimensions) for dims and reshape",
            "cannot have empty reshape",
            "(nhwc nchw require|non-linear io format ... requires) 3 dims",
            "(shape tensors are|non-linear io format is) only supported for (the|) tensorrt platform",
            "when preserve_ordering is true",
            "warmup setting (expects|must)",
            "response cache does not currently support model",
            "unexpected (allow-ragged for|data type for control)",
            "specified sequence control ... does not provide",
            "optional input ... is not supported for models that support batching",
            "optional is set to true for input ... doesn t support optional",
            "specifies profile field which is only supported",
            "(unknown execution accelerator|unsupported precision mode|unknown parameter ... execution accelerator)",
            "scalar tensor ... should only provide 1",
            "expects (all dimensions|the first dimension) ... but the model specified",
            "model expected ... dimensions but received",
            # A platform's name, given as the backend's.
            "unable to find libtriton_(tensorrt_plan|onnxruntime_onnx|pytorch_libtorch|tensorflow_savedmodel)",
            "library for backend (tensorrt_plan|onnxruntime_onnx|pytorch_libtorch|tensorflow_savedmodel)",
            unless=["unexpected platform type ensemble"],
        ),
    ),
    DiagnosisRule(
        Reason.SHAPE_OUTSIDE_PROFILE,
        LinePattern(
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
            "batch size ... max allowed is",
            "(batch size|batch_size) ... (exceeds|larger than|greater than) (the|) (max_batch_size|maximum|max)",
            "engine supports min opt max",
            "engine was built with static shapes for input",
            "tensor ... has invalid shape ... expected",
            "(outside|out) of (the|) (optimization|) profile",
            "failed to (find|match) any ... optimization profile",
            "no valid profile found",
            "input size ... (not equal to|greater than) max model size",
            "trt failed to set (binding dimension|input shape)",
        ),
    ),
)

SUSPECTED = (
    DiagnosisRule(
        Reason.PORT_IN_USE,
        LinePattern("failed to start (http|grpc|metrics) service", "failed to bind", "no address added out of total"),
        errors_only=True,
        refuted_by=LinePattern(
            "(cannot assign requested address|address family not supported)",
            *(f"(bind|socket|listen) ... {errno}" for errno in NOT_PERMITTED),
        ),
    ),
    # Triton's wrappers around a backend's error, and what it says where it found no GPU that it can use.
    DiagnosisRule(
        Reason.TRITON_CONFIG_MISMATCH,
        LinePattern(
            "(autofill failed for model|unable to autofill for)",
            "tensorrt backend supports only gpu device",
            "specifies invalid or unsupported gpu id",
        ),
    ),
    DiagnosisRule(
        Reason.SHAPE_OUTSIDE_PROFILE,
        LinePattern("(failed to|could not|couldn t) (set|assign) (the|) (input|binding|) shape"),
    ),
    # TensorRT's runtime, called with tensors that are not set or do not fit each other.
    DiagnosisRule(
        Reason.INVALID_REQUEST,
        LinePattern(
            "(allinputdimensionsspecified|allinputshapesspecified|not all shapes are specified)",
            "(address is not set for|neither address or allocator is set for)",
            "(invalid tensor name|cannot find binding of given name)",
            "(executioncontext|iexecutioncontext|shapemachine) ... (shape error|must be equal|reshape)",
            "(invalid_argument|invalid argument) ... (invalid feed input name|got invalid dimensions for input)",
        ),
        errors_only=True,
    ),
)

GUESSES = (
    DiagnosisRule(Reason.PARALLELISM_MISMATCH, LinePattern("invalid device ordinal"), errors_only=True),
    DiagnosisRule(
        Reason.TRITON_CONFIG_MISMATCH,
        LinePattern(
            "(unavailable|failed to load ...) invalid argument",
            "poll failed for model directory",
            "(model configuration is not provided|cannot find parameter with name)",
            "(model configuration|config pbtxt|instance group|sequence batching|dynamic batching|model_warmup)",
            "(batch input|batch output|priority queue policy|initial_state) ... (must|expects|unknown)",
            "(graph spec|graph lower bound spec) expects",
            "has already appeared as an input or output",
            "must specify (name|data_type|dims|backend|step|model_name|input_map|output_map)",
            unless=["cuda"],
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.SHAPE_OUTSIDE_PROFILE,
        LinePattern(
            "(setbindingdimensions|setinputshape|validateinputbindings) ... (parameter check failed|condition)",
            "__len__ should return 0",  # the Python bindings' length of a shape that TensorRT refused
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.INVALID_REQUEST,
        LinePattern(
            "(executioncontext|iexecutioncontext) ... api usage error",
            "parameter check failed at ... (enqueue|enqueuev2|enqueuev3|execute|executev2|resolveslots)",
            "(statuscode|statusexception|statusruntimeexception|grpc_status|rpc error code) (invalid_argument|3)",
            "rpc error code invalidargument desc ... (input|output|model)",
            "(unexpected|invalid|unknown|missing|unsupported) ... (input|output|tensor) ... (for model|in request)",
            "(invalid|unexpected|unable to parse) ... (classification|sequence_id|shared_memory_region)",
            "(inference|infer|generate) request ... (must|expected|expecting|unexpected|invalid)",
            "invalid (shape|datatype|data type) for (input|output)",
            "inferenceserverexception 400",
            "(400 bad request|405 method not allowed|400 client error)",
            unless=["empty response"],
        ),
        errors_only=True,
    ),
    # The answer to every request for a model that failed to load.
    DiagnosisRule(
        Reason.INVALID_REQUEST,
        LinePattern("request for unknown model"),
        refuted_by=LinePattern("failed to load ... version"),
    ),
)
