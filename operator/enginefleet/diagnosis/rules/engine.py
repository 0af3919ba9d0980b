"""Rules for an engine that TensorRT's runtime will not load, or that trtexec cannot save."""

from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import DiagnosisRule

_SECOND_GPU = LinePattern("(gpu device|on gpu|on device) (1|2|3|4|5|6|7)")

REFUSED = (
    DiagnosisRule(
        Reason.ENGINE_WRONG_SM,
        LinePattern(
            "(generated|built) on an incompatible device",
            "expecting compute ... got compute",
            "no compatible device was found for instantiating tensorrt engine",
        ),
    ),
    DiagnosisRule(
        Reason.MIXED_GPUS,
        # SM 0 is no GPU: that is a fault inside the builder.
        LinePattern("compiled assuming that device ... was sm", unless=["is sm 0"]),
    ),
    DiagnosisRule(Reason.MIXED_GPUS, LinePattern("cuda error (209|300) loading a module"), given=_SECOND_GPU),
    DiagnosisRule(
        Reason.ENGINE_VERSION_MISMATCH,
        LinePattern(
            "not compatible with this version of tensorrt",
            "expecting library version",
            "version tag does not match",
            "serialized engine version",
            "incompatible serialization version",
            "serialization version is not supported",
            "(stdversionread|safeversionread) ... failed",
            "platform (specific|) tag mismatch",
            "kplan_magic_tag",  # what 8.6 says of an older plan
            "old deserialization call on a newer plan",
            "plan major version does not match",
            "engine ... (built|created) with (a different|a newer|an older) version of tensorrt",
            "program was serialized for a different torch-tensorrt",
            "different tensorrt-llm version to build engine and run engine",
            "assertion failed d a length",  # a plugin of TensorRT-LLM reads what another version wrote
            unless=["got 0 0 0"],
        ),
    ),
    DiagnosisRule(
        Reason.MISSING_PLUGIN,
        LinePattern(
            "cannot deserialize plugin",
            "iplugincreator(|interface) not found in plugin registry",
            "serialized engine contains plugin but no plugin factory",
            "serialization assertion creator failed",
        ),
    ),
)

DAMAGED = (
    DiagnosisRule(
        Reason.ENGINE_WRITE_FAILED,
        LinePattern(
            "(saving|serializing|writing) (the|) engine (to file|) failed",
            "(failed|unable) to (save|write) (the|) (serialized|) (engine|plan)",
            "cannot (write|save) (to|) (the|) (engine|filestreamwriter)",
            "cannot open engine file ... (write|writing)",
            "(permissionerror|read-only file system) ... (engine|plan|trt) $",
        ),
    ),
    DiagnosisRule(
        Reason.ENGINE_CORRUPT,
        LinePattern(
            "size specified in header does not match",
            "magic tag does not match",
            "(magictag|magictagread|sizeread|kexpected_magic_tag|kend_of_plan_marker) ... failed",
            "(crc-32 checksum|checksum) does not match value in archive",
            "expecting library version ... got 0 0 0",
            "cannot deserialize with an empty memory buffer",
            "deserializecudaengine ... (blob nullptr|size 0)",
            "serialization assertion ... (header size|blobsize|plansize|mend|expectedtypehash)",
            "(engine|plan) (file|blob|) (is|may be) (corrupt|corrupted|truncated|empty|incorrect)",
            "engine plan (blob size mismatches|header entry count is inconsistent)",
            "failed to (verify a plan tag|read header from the stream)",
        ),
    ),
    DiagnosisRule(
        Reason.MISSING_PLUGIN,
        LinePattern("(could not|cannot) find plugin", "(could not|failed to|unable to) load plugin library"),
        resolved_by=LinePattern("successfully created plugin", "engine (generation completed|built) in"),
    ),
)

GUESSES = (
    DiagnosisRule(
        Reason.ENGINE_VERSION_MISMATCH,
        LinePattern("assertion failed"),
        errors_only=True,
        given=LinePattern("(deserializeplugin|remaining_buffer_size)"),
    ),
    DiagnosisRule(
        Reason.ENGINE_CORRUPT,
        LinePattern("serialization (assertion|error)", "error code 1 serialization"),
        errors_only=True,
    ),
)
