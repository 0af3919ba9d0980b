"""The default scope of each reason, for a failure that was reported without one, such as from another program's log."""

from enginefleet.api.problem import Problem, Scope
from enginefleet.diagnosis import Reason

_REASONS = {
    Scope.MODEL: (
        Reason.BACKEND_MISSING,
        Reason.CHECKSUM_MISMATCH,
        Reason.CORRUPT_CHECKPOINT,
        Reason.CORRUPT_ONNX,
        Reason.ENGINE_VERSION_MISMATCH,
        Reason.GIT_LFS_POINTER,
        Reason.INVALID_GRAPH,
        Reason.INVALID_PROFILE,
        Reason.INVALID_REPOSITORY,
        Reason.INVALID_SAMPLES,
        Reason.INVALID_SPEC,
        Reason.MISSING_EXTERNAL_DATA,
        Reason.MISSING_OPTIMIZATION_PROFILE,
        Reason.MISSING_PLUGIN,
        Reason.MODEL_TOO_LARGE,
        Reason.NOT_ONNX,
        Reason.PREBUILT_ENGINE,
        Reason.PYTHON_MODEL_FAILED,
        Reason.SHAPE_OUTSIDE_PROFILE,
        Reason.SHARING_NOT_SET_UP,
        Reason.SOURCE_CHANGED,
        Reason.SOURCE_FORBIDDEN,
        Reason.SOURCE_NOT_FOUND,
        Reason.SOURCE_UNAUTHORIZED,
        Reason.STALE_DIGEST,
        Reason.TOKEN_LIMIT_EXCEEDED,
        Reason.TRITON_CONFIG_MISMATCH,
        Reason.UNPINNED_FILES,
        Reason.UNSAFE_EXTERNAL_DATA,
        Reason.UNSUPPORTED_DATA_TYPE,
        Reason.UNSUPPORTED_MODEL,
        Reason.UNSUPPORTED_OPERATOR,
        Reason.UNSUPPORTED_QUANTIZATION,
    ),
    Scope.CLASS: (Reason.BUILD_TIMEOUT,),
    Scope.NODE: (
        Reason.DRIVER_TOO_OLD,
        Reason.ENGINE_WRONG_SM,
        Reason.MIXED_GPUS,
        Reason.RUNTIME_BROKEN,
        Reason.SHARED_MEMORY_TOO_SMALL,
        Reason.TOO_FEW_GPUS,
        Reason.UNUSABLE_GPU_ON_NODE,
    ),
    Scope.GPU: (
        Reason.ENGINE_NOT_VERIFIED,
        Reason.GPU_LOST,
        Reason.GPU_OUT_OF_MEMORY,
        Reason.GPU_XID,
        Reason.ILLEGAL_MEMORY_ACCESS,
        Reason.KERNEL_LAUNCH_FAILED,
        Reason.MIG_NOT_CONFIGURED,
    ),
}
_SCOPES = {reason.value: scope for scope, reasons in _REASONS.items() for reason in reasons}


def with_default_scope(problem: Problem) -> Problem:
    """Fills in the scope. For an unlisted reason, a transient failure is the node's and a lasting one the class's."""
    usual = _SCOPES.get(problem.reason, Scope.NODE if problem.transient else Scope.CLASS)
    return problem if problem.scope else problem.replace(scope=usual)
