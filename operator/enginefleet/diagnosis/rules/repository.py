"""Rules for Triton's messages about an invalid model repository, and about a Python model that cannot load."""

from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import NOT_PERMITTED, DiagnosisRule

_PYTHON_FAILED = "(initialize python stub ...|version ... internal|unavailable internal|failed to create instance)"
_EXCEPTION = (
    "(attributeerror|assertionerror|filenotfounderror|indexerror|keyerror|nameerror|notimplementederror|runtimeerror"
    "|typeerror|unboundlocalerror|valueerror|zerodivisionerror|exception|tritonmodelexception)"
)

REFUSED = (
    # An unfilled ${placeholder} is the cause, whichever error quotes it.
    DiagnosisRule(
        Reason.TRITON_CONFIG_INVALID, LinePattern("(failed to load ... version|unavailable|poll failed) ... ${")
    ),
    DiagnosisRule(
        Reason.INVALID_REPOSITORY,
        LinePattern(
            "directory name must equal model name",
            "could not determine backend for model",
            "must specify (platform or|) backend for",
            "not unique across all model repositories",
            # A file that the configuration names, or that the backend expects.
            "unable to find ... for model instance",
            "python model file not found in",
            "(failed to load ... version|unavailable internal|failed to create instance) ... text file for read",
            "(failed to get the canonical path for|python environment should contain an activate script)",
            "label file path ... is outside model directory",
            "library name ... escapes backend directory",
            "batching library path (escapes|not found)",
            # An ensemble's steps.
            "ensemble ... contains models that are not available",
            "circular dependency between ensembles",
            "must specify ... (for|of) ensemble",
            "inconsistent (shape|data type) ... inferred from model",
            "ensemble ... (inconsistent|which only allows maximum batch size|mapped to multiple|mapped to the same)",
            "mapped to multiple ensemble tensors",
            "ensemble (input|output|tensor) ... (is not used|is unused|is not written|no source for|only once)",
            "in ensemble ... (non-existing|is not mapped|is not defined|different decoupled models)",
            "ensemble (model|scheduling) ... (must have platform type|must be set for|cannot be set for)",
            "(should|can) not be specified for ensemble",
            unless=NOT_PERMITTED,
        ),
    ),
    DiagnosisRule(
        Reason.BACKEND_MISSING,
        LinePattern(
            "unable to find (backend library|python backend based backend library)",
            "unable to find ... for model ... searched",
            "unable to find ... for repo agent ... searched",
            "is not found searched paths",
            # Without TensorRT's backend the image is broken, and a platform's name is no backend's.
            unless=[
                "(libtriton_|for backend )tensorrt",
                "(libtriton_|for backend )(tensorrt_plan|onnxruntime_onnx|pytorch_libtorch|tensorflow_savedmodel)",
            ],
        ),
    ),
    DiagnosisRule(
        Reason.PYTHON_MODEL_FAILED,
        LinePattern(
            f"{_PYTHON_FAILED} (syntaxerror|indentationerror|taberror)",
            "has no attribute tritonpythonmodel",
            "does not implement execute method",
            "auto_complete_config function in model ... must return",
        ),
    ),
)

# An exception may carry any other cause, and each ensemble that calls a failed model fails too.
SUSPECTED = (
    DiagnosisRule(
        Reason.PYTHON_MODEL_FAILED,
        LinePattern(
            "failed to initialize python stub",
            f"{_PYTHON_FAILED} {_EXCEPTION}",
            unless=["(cuda|nccl|mpi|timeouterror|connectionerror|oserror)"],  # transient, or the node's fault
        ),
        # TensorRT-LLM's own models are written in Python, and the user cannot fix them.
        refuted_by=LinePattern("(tensorrt_llm|tensorrt-llm|trt-llm)"),
    ),
)

GUESSES = (
    DiagnosisRule(
        Reason.INVALID_REPOSITORY,
        LinePattern(
            "ensemble ... depends on ... (whose required version|which has no loaded version|which is not valid)",
            unless=["failed with error"],
        ),
    ),
)
