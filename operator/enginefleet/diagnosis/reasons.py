"""Every reason a failure can have, with its remedy and whether a retry can help."""

from enum import StrEnum
from typing import Self

# Transient: a retry in a fresh process can succeed. Permanent: the model or the machine must change first.
_TRANSIENT = True
_PERMANENT = False

# A permanent failure is retried only when the spec changes, so a remedy outside the spec must name an annotation.
# `retry` reuses the pinned files, so a remedy that changes the files names `refetch`.
_REFETCH = (
    "If you change files at the same storageUri, set the annotation enginefleet.dev/refetch to a new value, and "
    "update any sha256 or digest."
)
_RETRY = "If the model's spec stays the same, then set its annotation enginefleet.dev/retry to a new value."
_SECRET_DELAY = "The routers follow a change of the Secret by themselves, usually within 90 s."
_VERBOSE_LOG = (
    "set build.verboseLog: true, set the annotation enginefleet.dev/retry to a new value, and read `enginefleet logs "
    "MODEL`"
)


class Reason(StrEnum):
    """Why something failed. The value is the name used in status, events, metrics and logs."""

    transient: bool
    remedy: str

    def __new__(cls, value: str, transient: bool = _PERMANENT, remedy: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.transient = transient
        member.remedy = remedy
        return member

    # The engine
    ENGINE_WRONG_SM = (
        "EngineWrongSM",
        _PERMANENT,
        "The engine was built for another compute capability than this GPU has. Build one engine on each "
        "kind of GPU that serves it, and keep each away from the others (acceleratorSelector, or "
        "CUDA_VISIBLE_DEVICES where a machine has several kinds).",
    )
    ENGINE_VERSION_MISMATCH = (
        "EngineVersionMismatch",
        _PERMANENT,
        "An engine loads only in the exact TensorRT version and platform that built it. Rebuild it in the image that "
        f"serves it; in the chart, give runtimes.<name> a builder image made from its Triton image. {_RETRY}",
    )
    ENGINE_CORRUPT = (
        "EngineCorrupt",
        _TRANSIENT,
        "The engine file is empty, truncated or not a plan of this TensorRT version. In a cluster the agent replaces "
        "it; if that recurs, check the node's disk. Elsewhere, compare its size and checksum with the original, check "
        "that no exporter put its own header before the plan, and rebuild it.",
    )
    ENGINE_WRITE_FAILED = (
        "EngineWriteFailed",
        _TRANSIENT,
        "The engine could not be saved. Check that the output directory exists, is writable by the building user "
        "and has room (chart value agent.cache).",
    )
    ENGINE_NOT_VERIFIED = (
        "EngineNotVerified",
        _TRANSIENT,
        "The pod was given a GPU on which this engine has not been verified. It starts once the node's agent has "
        "checked that GPU. If it never does, ask the administrator whether the agent sees that GPU and finds it "
        "healthy (kubectl describe gpunode NODE).",
    )
    MIXED_GPUS = (
        "MixedGPUs",
        _PERMANENT,
        "One process used GPUs of different kinds, although each may work alone. Run one server for each "
        "kind of GPU, limited to it with CUDA_VISIBLE_DEVICES or a request for one GPU, with an engine "
        "built on that kind.",
    )
    MISSING_PLUGIN = (
        "MissingPlugin",
        _PERMANENT,
        "The engine needs a TensorRT plugin that is not registered in this process. Load the plugin library "
        "that it was built with (initLibNvInferPlugins, trtexec --staticPlugins, or Triton's "
        "--backend-config=tensorrt,plugins=), or name a runtime whose images hold it.",
    )

    # The build
    WORKSPACE_TOO_SMALL = (
        "WorkspaceTooSmall",
        _PERMANENT,
        "Every tactic for a layer needs more scratch memory than the builder may use. Raise "
        "build.workspaceMiB (trtexec --memPoolSize=workspace:), or lower the largest shapes in "
        "build.profiles.",
    )
    BUILDER_INTERNAL_ERROR = (
        "BuilderInternalError",
        _PERMANENT,
        "TensorRT's optimizer failed on this graph. If it found no implementation for a node, first raise "
        "build.workspaceMiB, if you set it. Otherwise try a runtime with a newer TensorRT, build.precision: fp32 or "
        "narrower build.profiles, and report the layer to NVIDIA. For a verbose log (trtexec --verbose), "
        f"{_VERBOSE_LOG}.",
    )
    BUILD_TIMEOUT = (
        "BuildTimeout",
        _TRANSIENT,
        "The build was stopped at its time limit. Raise build.timeoutSeconds, use fewer build.profiles, or "
        "check whether another workload keeps the GPU busy.",
    )
    ACCURACY_LOSS = (
        "AccuracyLoss",
        _PERMANENT,
        "The engine's outputs differ from the original model's, often because values overflow FP16. With "
        "build.precision: fp16, add the node that goes wrong first, or its operator type, to build.keepFp32; or set "
        "build.precision: fp32. If generated inputs do not suit the model, give real ones in validation.samplesUri; "
        "if the error is acceptable, raise validation.maxRelativeError. With int8 or fp8, say how much loss is "
        "acceptable in validation.maxRelativeError, minCosine or minTopClassAgreement, give more samples, or use "
        "fp16 or auto. For a language model, try another "
        "build.llm.dtype or build.llm.backend, check what validation.prompts expects, and use acceleratorSelector to "
        "exclude a GPU class whose answers differ from the others'.",
    )
    SERVING_FAILED_ENGINE = (
        "ServingFailedEngine",
        _PERMANENT,
        "The pods serve an engine that an earlier release of enginefleet accepted, and its rebuild fails the current "
        "accuracy check, so clients may be getting wrong answers. The pods keep running. Follow the remedy of the "
        "model's AccuracyLoss, or set replicas to 0 until it is fixed.",
    )
    ENGINE_OUTDATED = (
        "EngineOutdated",
        _PERMANENT,
        "This node's driver, GPUs or files have changed, and an engine that an earlier release of enginefleet made "
        "cannot be verified again. Let the model roll out: remove suspend, or fix what blocks the rollout.",
    )

    # The model
    UNSUPPORTED_OPERATOR = (
        "UnsupportedOperator",
        _PERMANENT,
        "This TensorRT cannot import an operator as the graph uses it, or ONNX Runtime cannot run it for the accuracy "
        "check. Choose a runtime with a newer TensorRT. Or export the model without it or with another opset, or fold "
        f"constants with `polygraphy surgeon sanitize --fold-constants`. {_REFETCH} Only an operator that a plugin "
        "supplies needs a runtime with that plugin together with validation.compareOutputs: false.",
    )
    UNSUPPORTED_DATA_TYPE = (
        "UnsupportedDataType",
        _PERMANENT,
        "A tensor has a type that TensorRT or Triton cannot handle in that place. Export the model with FP32, FP16, "
        f"BF16, INT8, UINT8, INT32, INT64 or BOOL inputs and outputs, and cast inside the graph. {_REFETCH}",
    )
    UNSUPPORTED_QUANTIZATION = (
        "UnsupportedQuantization",
        _PERMANENT,
        "TensorRT takes quantized graphs only as symmetric QuantizeLinear and DequantizeLinear pairs with fixed "
        "scales. Point storageUri at the float export of the model (usually model.onnx), and set build.precision to "
        "int8, fp8 or auto, as docs/precision.md shows. If the message says that the float graph cannot be quantized, "
        f"set build.precision: fp16. {_REFETCH}",
    )
    INVALID_GRAPH = (
        "InvalidGraph",
        _PERMANENT,
        "The graph breaks a rule of ONNX or TensorRT. Run onnx.checker.check_model(path, full_check=True) on it, fold "
        f"constants with `polygraphy surgeon sanitize --fold-constants`, or export it again. {_REFETCH}",
    )
    TENSOR_TOO_LARGE = (
        "TensorTooLarge",
        _PERMANENT,
        "A tensor has more elements than TensorRT can index there, which for most layers is 2^31 - 1. Lower "
        "build.maxBatchSize or the largest shapes in build.profiles (trtexec --maxShapes), or split the tensor in the "
        f"graph. A runtime with a newer TensorRT lifts the limit for some layers. {_REFETCH}",
    )
    MISSING_EXTERNAL_DATA = (
        "MissingExternalData",
        _PERMANENT,
        "The ONNX file keeps its weights in other files, which were not found. Put them beside it, under the names "
        f"that it records, where the same credentials can read them; storageUri still names the ONNX file. {_REFETCH} "
        "In your own code, parse the model by its path, not from bytes.",
    )
    UNSAFE_EXTERNAL_DATA = (
        "UnsafeExternalData",
        _PERMANENT,
        "The ONNX file refers to weights outside its own directory. Save it again with relative locations and no "
        f"links, for example onnx.save(model, path, save_as_external_data=True, location='weights.bin'). {_REFETCH}",
    )
    GIT_LFS_POINTER = (
        "GitLFSPointer",
        _PERMANENT,
        "The file is a git-LFS pointer, not the model. Run `git lfs install && git lfs pull`, or point storageUri at "
        f"the file's content (on Hugging Face, hf:// or a /resolve/ URL). {_REFETCH}",
    )
    CORRUPT_ONNX = (
        "CorruptONNX",
        _PERMANENT,
        "The file is not a valid ONNX model: it may be truncated, a web page, a git-LFS pointer or another format. "
        "Check its size and first bytes, run onnx.checker.check_model on it, then download or export it again. "
        f"{_REFETCH}",
    )
    NOT_ONNX = (
        "NotONNX",
        _PERMANENT,
        "The model is a checkpoint, and has no ONNX file. Export it with the command in the message, where DIRECTORY "
        "is a local copy of it, upload the result, and point storageUri at that file. A language model needs no "
        f"export: set modelFormat.name to tensorrt-llm. {_REFETCH}",
    )
    CORRUPT_CHECKPOINT = (
        "CorruptCheckpoint",
        _PERMANENT,
        "The checkpoint is incomplete or damaged. Point storageUri at the directory that holds config.json, the "
        "safetensors weights and the tokenizer, and download or save the file that the message names again. "
        f"{_REFETCH}",
    )
    UNSUPPORTED_MODEL = (
        "UnsupportedModel",
        _PERMANENT,
        "This runtime cannot serve this kind of checkpoint. Use a text generator with safetensors weights, or "
        "name a runtime or a build.llm.backend that supports its architecture and its quantization; docs/llm.md "
        f"lists them. {_REFETCH}",
    )
    MODEL_TOO_LARGE = (
        "ModelTooLarge",
        _PERMANENT,
        "The model or its manifest exceeds the size limit that the message names. Save a graph above 2 GiB with "
        "external data. If the files are too large in total, ask the administrator to raise the chart value "
        "source.policy.maxSizeGib. Move long validation.samples to a file in validation.samplesUri, and long env "
        f"values to a ConfigMap. {_REFETCH}",
    )
    MISSING_OPTIMIZATION_PROFILE = (
        "MissingOptimizationProfile",
        _PERMANENT,
        "An input has dynamic dimensions, and no range to build for was given or could be derived. Give it min, opt "
        "and max shapes in build.profiles (trtexec --minShapes, --optShapes, --maxShapes); the other inputs' shapes "
        "are derived. `enginefleet prepare MODEL.onnx -f MANIFEST --out DIR` tries them without a GPU.",
    )
    INVALID_PROFILE = (
        "InvalidProfile",
        _PERMANENT,
        "A profile does not fit the model. In build.profiles use the model's own input names and ranks, repeat its "
        "fixed dimensions, keep min <= opt <= max, and stay within what the graph can run, such as its longest "
        "sequence. Or leave the profile out, to have it derived: `enginefleet prepare MODEL.onnx --out DIR` shows "
        "the result.",
    )
    INVALID_SAMPLES = (
        "InvalidSamples",
        _PERMANENT,
        "The validation inputs do not fit the model. Give real ones, under the model's input names and with their "
        "types and ranks: a few values in validation.samples, or an .npz file, as numpy.savez writes one, in "
        "validation.samplesUri. After you correct the file, give it a new URI. The annotation enginefleet.dev/refetch "
        "would also read it again, and the model with it.",
    )
    INVALID_SPEC = (
        "InvalidSpec",
        _PERMANENT,
        "Correct the field that the message names: `enginefleet validate FILE --server` finds it in the manifest, and "
        "`kubectl explain inferencemodel.spec.FIELD` says what it takes. If the message comes from an admission "
        "policy, add what it asks for, such as a label in podLabels. If it names a key of the Secret, correct that, "
        "and set the annotation enginefleet.dev/retry to a new value.",
    )

    # Serving
    SHAPE_OUTSIDE_PROFILE = (
        "ShapeOutsideProfile",
        _PERMANENT,
        "A request's shape is outside the range that the engine was built for. Send smaller batches or accepted "
        "shapes, or rebuild with wider build.profiles or build.maxBatchSize. For a multimodal TensorRT-LLM engine, "
        "set --max_multimodal_len to batch size x visual tokens per image x images per request.",
    )
    TOKEN_LIMIT_EXCEEDED = (
        "TokenLimitExceeded",
        _PERMANENT,
        "The request has more tokens than the engine or its KV cache allows. Shorten the prompt or the output, or "
        "raise build.llm.maxInputLen, maxSeqLen and maxNumTokens (trtllm-build --max_input_len, --max_seq_len, "
        "--max_num_tokens). Where the message says that one of them is above the checkpoint's context length, lower it "
        "or leave it out.",
    )
    TRITON_CONFIG_MISMATCH = (
        "TritonConfigMismatch",
        _PERMANENT,
        "Triton's model configuration disagrees with the model, or with itself. Make the names, types, dims and "
        "max_batch_size in config.pbtxt match the model (dims omit the batch axis when max_batch_size is above 0), "
        f"or leave them out and let Triton complete them. {_REFETCH}",
    )
    TRITON_CONFIG_INVALID = (
        "TritonConfigInvalid",
        _PERMANENT,
        "Triton cannot read the model's config.pbtxt. Correct it at the line and column that the message gives: "
        "look for a misspelt field, a field that this Triton does not have, a missing bracket or quote, or a "
        "${placeholder} that was never filled in. " + _REFETCH,
    )
    INVALID_REQUEST = (
        "InvalidRequest",
        _PERMANENT,
        "The server refused a client's request. Compare its model name, version, input names, datatypes, shapes and "
        "byte sizes with the answer to GET /v2/models/MODEL, and send HTTP to the HTTP port (8000) and gRPC to the "
        "gRPC port (8001).",
    )
    MESSAGE_TOO_LARGE = (
        "MessageTooLarge",
        _PERMANENT,
        "A request or an answer is larger than its transport allows. Send smaller batches, and tensors as binary "
        "data instead of JSON, or raise the limit that the message names: the client's "
        "grpc.max_receive_message_length, a proxy's body size, or Triton's --http-max-input-size. No gRPC message "
        "can exceed 2 GiB.",
    )
    INVALID_REPOSITORY = (
        "InvalidRepository",
        _PERMANENT,
        "Triton would not load this repository. Fix the model that the message names; `enginefleet validate MANIFEST "
        f"--model DIRECTORY` checks a local copy. {_REFETCH}",
    )
    PREBUILT_ENGINE = (
        "PrebuiltEngine",
        _PERMANENT,
        "The model is a prebuilt TensorRT plan, which runs only on the GPU kind and TensorRT version that built it. "
        f"Put its ONNX file there instead, as model.onnx, and an engine is built for each kind of GPU. {_REFETCH}",
    )
    BACKEND_MISSING = (
        "BackendMissing",
        _PERMANENT,
        "The runtime's Triton image has no such backend. Export the model to ONNX, put the backend's library in the "
        f"model's directory, or set `runtime` to one whose image has it (chart value runtimes.<name>). {_REFETCH}",
    )
    PYTHON_MODEL_FAILED = (
        "PythonModelFailed",
        _PERMANENT,
        "A Python model of the repository does not compile, or raised an exception while it loaded. Fix it at the "
        f"line shown; `enginefleet logs MODEL --serving` has all that it printed. {_REFETCH}",
    )
    MISSING_PYTHON_MODULE = (
        "MissingPythonModule",
        _PERMANENT,
        "Python code imports a module that its interpreter does not have. In a model of Triton's Python backend, "
        "correct the import, put the module beside the model's code, or name a conda-pack environment, made for the "
        f"backend's Python version, in the parameter EXECUTION_ENV_PATH. {_REFETCH} Or install the package in an "
        "image, and name that in the chart value runtimes.<name>.",
    )
    PORT_IN_USE = (
        "PortInUse",
        _TRANSIENT,
        "Another process listens on a port that the server needs; the containers of a pod share their ports, and "
        "with hostNetwork the node's too. Find it with `ss -ltnp` and stop it, or move one of the two (tritonserver "
        "--http-port, --grpc-port, --metrics-port).",
    )
    PROBE_FAILED = (
        "ProbeFailed",
        _TRANSIENT,
        "The container did not answer a health probe in time, so it was restarted or kept out of its Service. Read "
        "its own log for the cause (`enginefleet logs MODEL --serving`, or `kubectl logs POD --previous`). If it was "
        "only slow, give it more CPU in resources; in a pod that you wrote, also check the probe's port and path, and "
        "let a startupProbe outlast the model's load.",
    )
    PARALLELISM_MISMATCH = (
        "ParallelismMismatch",
        _PERMANENT,
        "The number of ranks does not fit the engine or the model. Start exactly tensor parallelism x pipeline "
        "parallelism ranks (mpirun -n, --world_size), or rebuild for the GPUs that there are, with a "
        "build.llm.tensorParallelism (--tp_size) that divides the number of attention heads.",
    )

    # Changes and traffic
    INTERFACE_CHANGED = (
        "InterfaceChanged",
        _PERMANENT,
        "The change would break clients that work today, so it is held and the earlier revision keeps serving. Restore "
        "what the message names. Or prepare the clients, and then approve this change with the annotation "
        "enginefleet.dev/approve-interface-change, whose value is in status.interfaceChange.approval.",
    )
    CANARY_FAILED = (
        "CanaryFailed",
        _PERMANENT,
        "The canary answered with clearly more server errors than the previous release, so it gets no more requests. "
        "Correct the change or roll it back. If the errors had another cause, set the annotation "
        "enginefleet.dev/retry to a new value to try it again.",
    )
    CANARY_DIFFERS = (
        "CanaryDiffers",
        _PERMANENT,
        "The canary's answers are too far from the serving release's, so it gets no requests. If the change is wrong, "
        "put the spec back. If the difference is intended, raise or remove rollout.maxCanaryDifference. Generated "
        "inputs may differ more than real ones, which validation.samplesUri supplies.",
    )
    CANARY_NOT_COMPARED = (
        "CanaryNotCompared",
        _PERMANENT,
        "A part of the change could not be compared, so the canary gets no requests. Remove "
        "rollout.maxCanaryDifference, and judge it yourself with canaryTrafficPercent: 0. If the cause has passed, set "
        "the annotation enginefleet.dev/retry to a new value to compare again.",
    )
    MAX_REPLICAS_REACHED = (
        "MaxReplicasReached",
        _TRANSIENT,
        "The load needs more pods than autoscaling.maxReplicas allows. Raise it, relax autoscaling.targetLatencyMs, or "
        "let the model use faster GPUs. `enginefleet plan MODEL --rate N` shows what a load needs.",
    )
    NO_GPU_FOR_LOAD = (
        "NoGpuForLoad",
        _TRANSIENT,
        "The load needs more pods, and no GPU that can hold the latency target is free, or the namespace's quota "
        "allows no more. Free or add GPUs, raise the quota, or relax autoscaling.targetLatencyMs.",
    )
    TOO_SLOW_FOR_TARGET = (
        "TooSlowForTarget",
        _TRANSIENT,
        "Requests take longer than autoscaling.targetLatencyMs even on an idle pod, so more pods would not help. Relax "
        "the target, send smaller requests, add a faster GPU class, or make the model faster, as with "
        "build.precision: fp16.",
    )
    WAKE_TIMED_OUT = (
        "WakeTimedOut",
        _TRANSIENT,
        "A request woke the model, and no pod became ready while the router held it. See what the pods wait for "
        "with `kubectl describe pods -l enginefleet.dev/model=MODEL`. Free or add a GPU, or, if they are only slow "
        "to start, raise router.wakeTimeoutSeconds.",
    )

    # The source
    SOURCE_NOT_FOUND = (
        "SourceNotFound",
        _PERMANENT,
        "No model was found at the given location. Check the path, the revision and the file name in storageUri; a "
        "private repository can also look absent without secretName. In a Triton repository, each model needs a "
        f"numbered version directory. {_REFETCH}",
    )
    SOURCE_UNAUTHORIZED = (
        "SourceUnauthorized",
        _PERMANENT,
        "The source refused the download. Name a Secret with valid credentials in secretName or imagePullSecrets, "
        "give serviceAccountName a cloud identity that may read it, accept the model's license if it is gated, or "
        "make a file on a PVC readable by all users; then set the annotation enginefleet.dev/retry to a new value.",
    )
    SOURCE_FORBIDDEN = (
        "SourceForbidden",
        _PERMANENT,
        "The cluster's policy does not allow this source. Move the model to an allowed scheme and host, or "
        "ask the administrator to widen the chart value source.policy.",
    )
    SOURCE_UNAVAILABLE = (
        "SourceUnavailable",
        _TRANSIENT,
        "The download failed or was cut off. If retries fail too, check DNS, proxies, network policies and any "
        "service mesh (docs/install.md) between the model's namespace and the host in storageUri. For a server with a "
        "private certificate, put its CA certificate in the key ca.crt of a Secret, and name that in secretName.",
    )
    SOURCE_TOO_SLOW = (
        "SourceTooSlow",
        _TRANSIENT,
        "The source sent almost nothing for a long time, so the download was abandoned. Check the server and any "
        "proxy in front of it, or move the model to a faster source.",
    )
    CHECKSUM_MISMATCH = (
        "ChecksumMismatch",
        _PERMANENT,
        "The downloaded bytes do not have the expected digest. Check that storageUri names the intended file, and "
        "update sha256 only if you trust the new content. If you restore the file instead, set the annotation "
        "enginefleet.dev/retry to a new value.",
    )
    UNPINNED_FILES = (
        "UnpinnedFiles",
        _PERMANENT,
        "sha256 covers only the ONNX file, and this model keeps its weights in other files. Remove sha256, and set "
        "digest to the value in the message.",
    )
    STALE_DIGEST = (
        "StaleDigest",
        _PERMANENT,
        "A rollback pinned the earlier files by their digest, which would keep the new ones out. Remove the field: "
        """kubectl patch imodel/NAME --type=merge -p '{"spec":{"digest":null}}'.""",
    )
    UNSAFE_PATH = (
        "UnsafePath",
        _PERMANENT,
        "The source has a file name or a link that cannot be stored inside the model's directory. Rename or remove "
        f"what the message names, or put the file itself in place of the link. {_REFETCH}",
    )
    UNUSABLE_IMAGE = (
        "UnusableImage",
        _PERMANENT,
        "The OCI image or artifact cannot be read as a model. Push it again, as an artifact of named files, or as an "
        f"image with the model in /models and layers that are plain, gzip or zstd. {_REFETCH}",
    )
    SOURCE_CHANGED = (
        "SourceChanged",
        _PERMANENT,
        "The bytes at the source differ from the digest pinned at the first fetch. Restore them and set the annotation "
        "enginefleet.dev/retry to a new value, or accept the new content by setting the annotation "
        "enginefleet.dev/refetch to a new value.",
    )

    # The GPU and its driver
    GPU_OUT_OF_MEMORY = (
        "GPUOutOfMemory",
        _TRANSIENT,
        "The GPU has too little free memory. See what else holds it with nvidia-smi, lower build.workspaceMiB, "
        "build.maxBatchSize or the largest shapes in build.profiles, use build.precision: fp16, or choose larger GPUs "
        "with acceleratorSelector.products. For a language model, lower build.llm.maxSeqLen or maxBatchSize, or raise "
        "build.llm.tensorParallelism.",
    )
    MODEL_DOES_NOT_FIT = (
        "ModelDoesNotFit",
        _PERMANENT,
        "The weights and the KV cache need more memory than this GPU has. Raise build.llm.tensorParallelism, "
        "lower build.llm.maxSeqLen or maxBatchSize, or choose larger GPUs with acceleratorSelector.products.",
    )
    DTYPE_NOT_ON_GPU = (
        "DtypeNotOnGPU",
        _PERMANENT,
        "This GPU cannot compute in the model's dtype or quantization. In place of build.precision: fp8, use auto, "
        "or give this GPU class int8 in classOverrides. For a language model, set build.llm.dtype: float16, or use a "
        "checkpoint that is quantized for the GPU. Or leave the GPU out with acceleratorSelector.minComputeCapability. "
        f"{_REFETCH}",
    )
    ILLEGAL_MEMORY_ACCESS = (
        "IllegalMemoryAccess",
        _TRANSIENT,
        "A CUDA kernel faulted, which makes every later CUDA call in that process fail. Retry in a fresh process, on "
        "another GPU if there is one. If it recurs, try a runtime with another TensorRT version, or another "
        "build.precision, check buffer sizes and plugins with compute-sanitizer, and look for Xid lines in dmesg.",
    )
    KERNEL_LAUNCH_FAILED = (
        "KernelLaunchFailed",
        _TRANSIENT,
        "CUDA could not launch a kernel, usually after an earlier fault in that process. In a pod, Triton is "
        "restarted automatically. If it recurs, read `enginefleet logs MODEL --serving`, and look for Xid lines in "
        "the node's dmesg.",
    )
    MEMORY_POOLS_UNSUPPORTED = (
        "MemoryPoolsUnsupported",
        _PERMANENT,
        "This GPU offers no CUDA memory pools (cudaMallocAsync), as is usual for a vGPU without unified "
        "memory. Enable unified memory in the hypervisor (on vSphere, pciPassthru0.cfg.enable_uvm=1); if "
        "that is not enough, pass the whole GPU through.",
    )
    UNSUPPORTED_SM = (
        "UnsupportedSM",
        _PERMANENT,
        "This GPU is too old or too new for this build of TensorRT or of another CUDA library; TensorRT "
        "10.5 and later need SM 7.5. Choose a runtime that supports it, or leave it out with "
        "acceleratorSelector.minComputeCapability or maxComputeCapability.",
    )
    DRIVER_TOO_OLD = (
        "DriverTooOld",
        _PERMANENT,
        "The NVIDIA driver is older than this CUDA version needs (CUDA 12 needs r535 and CUDA 13 r580 with TensorRT). "
        "Upgrade the node's driver, or choose a runtime with an older CUDA; on data-center GPUs the image's "
        "forward-compatibility libraries are tried first. If nvidia-smi fails in the container, it was given no driver "
        "at all.",
    )
    DRIVER_NOT_VISIBLE = (
        "DriverNotVisible",
        _TRANSIENT,
        "The process sees no NVIDIA driver or no GPU. Check that nvidia-smi works on the node and that the "
        "container runs with the NVIDIA runtime (docker run --gpus all, runtimeClassName: nvidia, chart "
        "value agent.gpuAccess).",
    )
    NVML_INIT_FAILURE = (
        "NVMLInitFailure",
        _TRANSIENT,
        "The driver is present but cannot be used. After a driver upgrade, reboot the node so that the kernel module "
        "and the libraries match, and drop stale CUDA compatibility libraries from the library path. If a running "
        "container lost its GPUs (Unknown Error), restart it and inject devices with CDI. An agent restarts itself to "
        "get a new driver's libraries.",
    )
    DRIVER_INSTALL_FAILED = (
        "DriverInstallFailed",
        _PERMANENT,
        "The NVIDIA kernel module could not be built or loaded. Check that the headers of the running kernel can be "
        "installed, that this driver version supports that kernel and this GPU, that nouveau or another NVIDIA "
        "driver is not loaded, and that Secure Boot accepts the module. Or use a precompiled driver, or the node "
        "image's own (the GPU Operator's driver.enabled=false).",
    )
    GPU_LOST = (
        "GPULost",
        _TRANSIENT,
        "The GPU no longer answers on the bus. Drain and power-cycle the node; if it recurs, check the "
        "card's power, cooling and seating, and replace it.",
    )
    GPU_XID = (
        "GPUXid",
        _TRANSIENT,
        "The driver reported a GPU fault. Look up the Xid number from dmesg in NVIDIA's Xid catalog: 13, "
        "31 and 43 usually blame the application, while ECC, NVLink and GSP faults need the node drained "
        "and the GPU reset or replaced.",
    )
    MIG_NOT_CONFIGURED = (
        "MIGNotConfigured",
        _PERMANENT,
        "MIG mode is on, but the GPU has no instances. Create them (nvidia-smi mig -cgi PROFILE -C, or the "
        "GPU Operator's label nvidia.com/mig.config), or turn MIG off.",
    )
    NO_PEER_ACCESS = (
        "NoPeerAccess",
        _PERMANENT,
        "GPUs that share a model cannot reach each other's memory; `nvidia-smi topo -p2p r` shows which can. Use "
        "GPUs that can, or one GPU (build.llm.tensorParallelism: 1). Otherwise do without peer access: set "
        "NCCL_P2P_DISABLE=1, and turn off TensorRT-LLM's own all-reduce (trtllm-build --use_custom_all_reduce "
        "disable, in the versions that have it).",
    )
    FABRIC_MANAGER_NOT_READY = (
        "FabricManagerNotReady",
        _TRANSIENT,
        "On a machine with NVSwitches, CUDA starts only after the fabric manager has set them up. Install "
        "nvidia-fabricmanager in exactly the driver's version, start it, and wait until `nvidia-smi -q` shows the "
        "fabric's state as Completed, or the service reports success.",
    )
    GPU_BUSY = (
        "GPUBusy",
        _TRANSIENT,
        "The GPU accepts no further process, usually because it is in exclusive mode and another one holds it. See "
        "which with nvidia-smi, and wait for it or stop it, or let processes share the GPU with `nvidia-smi -c "
        "DEFAULT`. If the device plugin shares the GPU through MPS, set the chart value mps.enabled.",
    )

    # The node
    HOST_OUT_OF_MEMORY = (
        "HostOutOfMemory",
        _TRANSIENT,
        "The process ran out of host memory or was killed at its limit. Raise that limit, or use a node with more "
        "RAM. A build's limit grows with the model's size: raise it with the chart value agent.buildMemoryBaseMiB, "
        "within agent.resources. For Triton pods, set resources, and for the download, sourceResources.",
    )
    SHARED_MEMORY_TOO_SMALL = (
        "SharedMemoryTooSmall",
        _PERMANENT,
        "/dev/shm is too small; containers get 64 MiB by default. For a model's pods, keep the chart value "
        "serving.emptyDirs true. Elsewhere mount an emptyDir with medium: Memory at /dev/shm, or pass --shm-size=1g "
        "or more to Docker.",
    )
    DISK_FULL = (
        "DiskFull",
        _TRANSIENT,
        "A disk or a storage quota is full. If the message names the cache's quota, raise the chart value "
        "agent.cache.quotaMiB, or delete models. Otherwise free space on the node, raise the pod's ephemeral-storage "
        "limit (sourceResources for the download), or move the engine cache to a larger volume (chart value "
        "agent.cache.hostPath).",
    )
    CACHE_NOT_WRITABLE = (
        "CacheNotWritable",
        _TRANSIENT,
        "The agent cannot write its engine cache. Point the chart value agent.cache.hostPath at a writable directory, "
        "and check its owner, mount options and SELinux label.",
    )
    BUILD_NOT_ISOLATED = (
        "BuildNotIsolated",
        _TRANSIENT,
        "The agent cannot isolate builds from the network, so it runs none. Its container needs the capabilities "
        "SYS_ADMIN and NET_ADMIN, and a seccomp profile that allows unshare. Exempt it from the policy that takes "
        "those away, or set the chart value agent.gpuAccess.privileged to true.",
    )
    UNUSABLE_GPU_ON_NODE = (
        "UnusableGPUOnNode",
        _PERMANENT,
        "The node is not used: one of its GPUs cannot run this model, and the device plugin cannot choose which GPU a "
        "pod gets. If acceleratorSelector excludes it, widen that. Otherwise remove that card or hide it from the "
        "device plugin and the agent, or choose a runtime that supports it.",
    )
    TOO_FEW_GPUS = (
        "TooFewGPUs",
        _PERMANENT,
        "A pod needs build.llm.tensorParallelism whole GPUs of one class on one node. Lower it, or add such a node.",
    )

    # The cluster
    RUNTIME_NOT_FOUND = (
        "RuntimeNotFound",
        _PERMANENT,
        "No runtime of that name serves the model's format. Set runtime to one under the chart value runtimes, or add "
        "runtimes.<name>, and check that its agent pods are running.",
    )
    RUNTIME_BROKEN = (
        "RuntimeBroken",
        _PERMANENT,
        "The image lacks TensorRT, Triton or a plugin, or their versions differ. Build the builder image from the "
        "Triton image of the chart value runtimes.<name>, with the TensorRT bindings of exactly that image's version, "
        f"and with each plugin at its path and checksum. {_RETRY}",
    )
    TRACING_UNAVAILABLE = (
        "TracingUnavailable",
        _PERMANENT,
        "trtllm-serve sends traces with Python packages that TensorRT-LLM does not install. Remove tracing, or use a "
        "runtime whose tritonImage has opentelemetry-sdk and opentelemetry-exporter-otlp.",
    )
    VERSION_CONFLICT = (
        "VersionConflict",
        _PERMANENT,
        "Code, a library or a model was made for another version of TensorRT, CUDA, PyTorch or ONNX than the one "
        "installed. Take all of them from one release, such as one NGC image (chart value runtimes.<name>), rebuild "
        f"plugins and backends against it, and update or export again whatever the message names. {_REFETCH} After "
        "any other change outside the spec, set the annotation enginefleet.dev/retry to a new value.",
    )
    NO_ELIGIBLE_NODES = (
        "NoEligibleNodes",
        _PERMANENT,
        "No node has a usable GPU that this model may run on. Loosen acceleratorSelector or nodeSelector, add "
        "tolerations for the GPU nodes' taints, or ask the administrator for a node that fits.",
    )
    IMAGE_PULL_FAILED = (
        "ImagePullFailed",
        _TRANSIENT,
        "The node cannot pull the image. Check its name and tag (chart value runtimes.<name>, or operator.image for "
        "the pod that fetches the model), imagePullSecrets, and that the node reaches the registry.",
    )
    UNSCHEDULABLE = (
        "Unschedulable",
        _TRANSIENT,
        "No node can take the pod now. Free or add GPUs, lower replicas or resources, or add the "
        "tolerations that the message asks for; if no node offers nvidia.com/gpu, check the device plugin.",
    )
    SHARING_NOT_SET_UP = (
        "SharingNotSetUp",
        _PERMANENT,
        "An administrator must set up time-slicing or DRA, and name it in the chart's serving.sharing.mechanism, as "
        "docs/sharing.md says. `enginefleet doctor` shows which the cluster can do. Until then, remove sharing.",
    )
    GPU_TAKEN = (
        "GPUTaken",
        _TRANSIENT,
        "An old pod was stopped to free a GPU for its replacement, and another pod took that GPU. The rollout "
        "continues when a GPU is free. Free or add one, or give the model a higher priorityClassName.",
    )
    WRITE_FAILED = (
        "WriteFailed",
        _TRANSIENT,
        "The API server failed to store one of the model's objects. If the message names an admission webhook, have "
        "its owner repair it; otherwise check the API server's health.",
    )
    POD_EVICTED = (
        "PodEvicted",
        _TRANSIENT,
        "The pod was evicted or preempted. Relieve the pressure that the message names, set resources to "
        "what the pod really uses, or give it a higher priorityClassName.",
    )
    POD_REJECTED = (
        "PodRejected",
        _TRANSIENT,
        "Kubernetes cannot create, admit or configure the pod. Fix what the message names: a quota, a Pod Security "
        "level, a RuntimeClass, a missing service account or Secret (secretName), or the node's device plugin if "
        "Allocate failed. If a security context constraint refuses the user ID, as on OpenShift, set the chart value "
        "assignedUserIds. If the cluster does not let the operator create NetworkPolicies, see access.networkPolicies "
        "in docs/security.md.",
    )
    VOLUME_MOUNT_FAILED = (
        "VolumeMountFailed",
        _TRANSIENT,
        "A volume cannot be mounted. Check that the PVC, Secret or host directory that the message names exists, and "
        "that the volume can be attached to this node.",
    )

    # Tokens and TLS
    TOKEN_SECRET_MISSING = (
        "TokenSecretMissing",
        _TRANSIENT,
        "Create the Secret in the model's namespace, with a key for each caller (kubectl create secret generic NAME "
        f"--from-file=CALLER=FILE), or correct access.tokenSecretName. {_SECRET_DELAY}",
    )
    TOKEN_SECRET_MALFORMED = (
        "TokenSecretMalformed",
        _TRANSIENT,
        "Each key of the Secret must be a caller's name, and its value a token of that caller's own, such as "
        f"`openssl rand -hex 32` prints. Correct or remove the key that the message names. {_SECRET_DELAY}",
    )
    TLS_SECRET_MISSING = (
        "TlsSecretMissing",
        _TRANSIENT,
        "Create the Secret in the model's namespace (kubectl create secret tls NAME --cert=FILE --key=FILE), or "
        f"correct access.tlsSecretName. If cert-manager issues it, see `kubectl describe certificate`. {_SECRET_DELAY}",
    )
    TLS_SECRET_MALFORMED = (
        "TlsSecretMalformed",
        _TRANSIENT,
        "The Secret needs a current certificate chain in tls.crt, and that certificate's unencrypted private key in "
        f"tls.key, both in PEM. {_SECRET_DELAY}",
    )
    ROUTER_UNAVAILABLE = (
        "RouterUnavailable",
        _TRANSIENT,
        "Only a router checks tokens and speaks TLS, so the model takes no request without one. Fix what the message "
        "names, such as a quota, an admission policy or the chart value router.image.",
    )

    # Anything else
    UNKNOWN = (
        "Unknown",
        _TRANSIENT,
        "No known cause matches. Start from the first error shown, since later ones are usually its symptoms. For a "
        f"verbose log of a model's build, {_VERBOSE_LOG}; elsewhere use trtexec --verbose or tritonserver "
        "--log-verbose=1.",
    )
