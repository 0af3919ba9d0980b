"""Rules for an installation with a component that is missing, or is built for another version."""

from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import DiagnosisRule

_CUDA_LIBRARY = (
    "lib(cudart|cublas|cublaslt|cudnn|cudnn_ops_infer|cudnn_cnn_infer|cudnn_ops|cudnn_graph|cufft|curand|cusparse"
    "|cusparselt|nvrtc|nvjitlink|nccl|myelin|nvparsers|torch_cuda|torch_cuda_cu|torch_cuda_cpp|c10_cuda)"
)
_FAST_MOVING = (
    "(tensorrt|tensorrt_bindings|tensorrt_llm|torch|torch_tensorrt|transformers|onnx|numpy|cuda|pynvml|modelopt"
    "|huggingface_hub|polygraphy)"
)

BROKEN = (
    DiagnosisRule(
        Reason.RUNTIME_BROKEN,
        LinePattern(
            "no module named tensorrt(|_bindings|_libs)",
            "(libnvinfer|libnvonnxparser|libnvinfer_plugin) so ... cannot open shared object",
            "unable to load library ... (libnvinfer_builder_resource|nvinfer_builder_resource)",
            "(tritonserver|trtexec) (command not found|executable file not found)",
            "unable to find (backend library|) (for backend tensorrt|libtriton_tensorrt)",
            "(unexpected platform type ensemble|ensemble scheduling not supported)",  # built without them
            unless=["dso_loader", "warning"],  # TensorFlow looks for TensorRT whenever it starts
        ),
    ),
    # The builder has not seen a graph yet, so this is no fault of its optimiser.
    DiagnosisRule(
        Reason.RUNTIME_BROKEN,
        LinePattern("error code 2 internal error"),
        errors_only=True,
        given=LinePattern(
            "builder creation failed", "(createinferbuilder|createcaskkernellibraryimpl|validatecaskklibsize)"
        ),
    ),
    DiagnosisRule(
        Reason.VERSION_CONFLICT,
        LinePattern(
            "(undefined symbol|symbol lookup error|undefined reference to ... nvinfer1)",
            "so ... version ... not found required by",
            "(tensorrt|tensorrt_bindings) ... has no attribute",
            f"module {_FAST_MOVING} ... has no attribute",
            f"cannot import name ... from {_FAST_MOVING}",
            # The package is there, and this part of it is not.
            f"no module named {_FAST_MOVING} (models|utils|runtime|llmapi|hlapi|bindings|_torch|_six|_core|mapping)",
            "tensor names in engine are not the same as expected",
            "triton no longer supports",
            "nvinfer1 ... has no member named",
            "(is not a member of|no member named ... in) nvinfer1",
            "(looser exception specification|looser throw specifier|marked override but does not override)",
            "backend api version does not support this backend",
            "tritonbackend api version ... does not support",
            "unable to find required entrypoint",
            "(compiled|built) (with|against|for|using) (a|) different (cuda|pytorch|tensorrt) (major|) version(|s)",
            "detected cuda version ... mismatches the version",
            "cudnn (version incompatibility|version mismatch)",
            "(cudnn_status_version_mismatch|cudnn_status_sublibrary_version_mismatch)",
            "loaded runtime cudnn library ... but source was compiled with",
            "(compiled using numpy 1 x cannot be run|numpy dtype size changed|module compiled against api version)",
            "rope_scaling must be a dictionary with",
            "tokenizer class ... does not exist or is not currently imported",
            "data did not match any variant of untagged enum",
            "(descriptors cannot ... be created directly|operator torchvision nms does not exist)",
            "(unknown option|unrecognized arguments) ... (--workspace|--explicitbatch|--maxbatch|--buildonly|--fp16)",
            f"{_CUDA_LIBRARY} so ... cannot open shared object",
            unless=["dso_loader", "nonetype object has no attribute"],
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.MISSING_PYTHON_MODULE,
        LinePattern("no module named", "modulenotfounderror", "requires the ... library but it was not found"),
        errors_only=True,
    ),
)

SUSPECTED = (
    # Healthy runs warn of a small difference too.
    DiagnosisRule(
        Reason.VERSION_CONFLICT,
        LinePattern("tensorrt was (linked|compiled) against ... but (loaded|is linked)"),
        hint=True,
        given=LinePattern(
            "(cublas|cudnn) (error in|failure)", "error code 1 (cublas|cudnn)", "cublasstatus cublas_status_success"
        ),
    ),
    # Code that calls an interface which has since changed.
    DiagnosisRule(
        Reason.VERSION_CONFLICT,
        LinePattern(
            "(cannot import name|got an unexpected keyword argument|unrecognized arguments|unknown option)",
            "attributeerror module ... has no attribute",
            "incompatible (function|constructor) arguments",
            "(entry point not found|procedure entry point|specified procedure could not be found)",
            "json exception out_of_range ... key ... not found",
            unless=["deserialize_cuda_engine"],  # it is given None after a build that failed
        ),
        errors_only=True,
    ),
    # ONNX Runtime only warns, and goes on without the GPU.
    DiagnosisRule(Reason.RUNTIME_BROKEN, LinePattern("failed to create (tensorrt|cuda)executionprovider")),
    DiagnosisRule(
        Reason.MISSING_PYTHON_MODULE,
        LinePattern("python stub ... importerror", "internal importerror"),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.RUNTIME_BROKEN,
        LinePattern(
            "cannot open shared object file",
            "unable to load (shared|backend) library",
            "unable to find ... for cache searched",
            "dll load failed",
            "(could not find|cannot load|could not load) ... (nvinfer|nvinfer_10) dll",
        ),
        errors_only=True,
    ),
)
