"""Rules for TensorRT's optimiser, and for the tools that check an engine's outputs."""

from enginefleet.diagnosis import outcomes
from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import DiagnosisRule

_NO_IMPLEMENTATION = LinePattern("could not find any implementation")
_BUILD_FAILED = LinePattern(
    "could not find any implementation",
    "engine (building failed|could not be created)",
    "building engine failed",
    "failed (building|to build)",
    "assertion (engine|engineptr) nullptr failed",
    "invalid engine please ensure the engine was built correctly",
)

# Why the builder found no tactic. It drops some for these causes in most healthy builds.
SHORTAGES = (
    DiagnosisRule(
        Reason.WORKSPACE_TOO_SMALL,
        LinePattern(
            "could not find any implementation ... insufficient workspace",
            "requires ... scratch space but only",
        ),
    ),
    DiagnosisRule(
        Reason.WORKSPACE_TOO_SMALL,
        LinePattern(
            "exceeded mem budget",
            "workspace (size|) is (too small|not sufficient|insufficient)",
        ),
        hint=True,
        given=_BUILD_FAILED,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    DiagnosisRule(
        Reason.GPU_OUT_OF_MEMORY,
        LinePattern("requested amount of (gpu|) memory ... could not be allocated"),
        hint=True,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    DiagnosisRule(
        Reason.GPU_OUT_OF_MEMORY,
        LinePattern(
            "gpu memory allocation (error|failed)",
            "device memory is insufficient",
            "user allocator error",
            "tactic ... (outofmemory|out of memory|oom error|cuda error 2)",
        ),
        hint=True,
        given=_BUILD_FAILED,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    DiagnosisRule(
        Reason.WORKSPACE_TOO_SMALL,
        LinePattern(
            "tactic ... due to (insufficient|insuficient) (memory|workspace)",
            "do not have sufficient workspace",
            "try increasing the workspace",
            "insufficient workspace",
            "scratch requested ... available",
        ),
        hint=True,
        given=_NO_IMPLEMENTATION,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
)

WRONG_ANSWERS = (
    DiagnosisRule(
        Reason.ACCURACY_LOSS,
        LinePattern(
            "(nan|inf) detected",
            "difference exceeds tolerance",
            "failed mismatched outputs",
            "errors detected in output",
            "(output|accuracy) validation failed",
            "not equal to tolerance",
            "tensor-likes are not close",
            "output(|s) contain(|s) (nan|inf)",
            "probability tensor contains either inf nan",
            unless=["no (nan|inf) detected"],
        ),
    ),
)

INTERNAL = (
    DiagnosisRule(
        Reason.BUILDER_INTERNAL_ERROR,
        LinePattern(
            "myelincheckexception",
            "myelinversionmismatch",
            "nvrtc (compilation failure|error)",
            "myelin ... assertion",
            "myelin (error|internal error) in",
            "(builder|myelinbuilder|codegenerator|buildserializednetwork) ... (myelin error|code 1 myelin)",
            "(buildserializednetwork|buildserializednetworktostream|buildenginewithconfig|optimizer|builder)"
            " ... error code (1|2|10) (internal error|cask)",
            "error code 2 internal error assertion",
            "error code 10 internal error",
            "assertion error in",
            "(e|error) ... skipping tactic ... due to exception",
            "could not find any (implementation|supported formats)",
            "no (implementation|valid tactics) ... (obeys|for node|for layer)",
            unless=[
                "assertion (engine|engineptr) nullptr failed",  # ends every failed build of TensorRT 8
                "(deserialize|deserializeengine|deserializecudaengine|enqueue|enqueuev3|execute) ... code 2",
            ],
        ),
        errors_only=True,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
)

GUESSES = (
    DiagnosisRule(
        Reason.BUILDER_INTERNAL_ERROR,
        LinePattern(
            "error code (1|2|9) (internal error|myelin|cask)",
            unless=["assertion (engine|engineptr) nullptr failed"],
        ),
        errors_only=True,
        given=_BUILD_FAILED,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    # A crash after the optimiser began, and before it finished.
    DiagnosisRule(
        Reason.BUILDER_INTERNAL_ERROR,
        LinePattern("segmentation fault"),
        given=LinePattern("local timing cache in use", "applying generic optimizations"),
        refuted_by=outcomes.ENGINE_BUILT,
    ),
)
