"""Rules for a model's files that cannot be fetched, found or read."""

from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import NOT_PERMITTED, DiagnosisRule

UNREADABLE = (
    DiagnosisRule(
        Reason.GIT_LFS_POINTER,
        LinePattern(
            "modelproto has no field named version",
            "git-lfs github com spec",
            "(is|be|like) a (git-lfs|git lfs|lfs) pointer",
            "without having git-lfs installed",
            "invalid load key v",
        ),
    ),
    DiagnosisRule(
        Reason.MODEL_TOO_LARGE,
        LinePattern(
            "(exceeds|exceeded) maximum protobuf size",
            "protobuf ... (larger than 2gb|too large 2gb)",
            "(proto size|serialized model) is larger than the (2 gb|2gb|2gib) limit",
            "protocol message was rejected because it was too big",
            unless=["warning", "(modelinferrequest|modelinferresponse)"],
        ),
    ),
    DiagnosisRule(
        Reason.UNSAFE_EXTERNAL_DATA,
        LinePattern(
            "points outside the directory",
            "relative paths to parent ... not allowed",
            "should be a relative path but it is an absolute path",
            "external data path ... escapes",
        ),
    ),
    DiagnosisRule(
        Reason.MISSING_EXTERNAL_DATA,
        LinePattern(
            "(weightscontext|onnx2trt_utils|importerutils) cpp ... failed to open file",
            "failed to open file ... (onnx data|onnx_data|weight|weights|bias)",
            "data of tensorproto ... should be stored in",
            "failed to read weights from external file",
            "unexpected size for the external weights",
            "external (data|weights|initializer) ... (not found|does not exist|no such file|out of bounds)",
            "(no such file or directory|cannot get file size|getfilelength) ... (onnx data|onnx_data)",
            "(onnx data|onnx_data) ... (no such file or directory|cannot find the file)",
            "model_path must not be empty",
            "deserialize tensor ... (no such file|cannot find the file)",
            unless=NOT_PERMITTED,
        ),
    ),
    DiagnosisRule(
        Reason.MISSING_EXTERNAL_DATA,
        LinePattern("failed to open file"),
        hint=True,
        given=LinePattern("failed to import (initializer|initialzer)", "convertonnxweights"),
    ),
    DiagnosisRule(
        Reason.SOURCE_NOT_FOUND,
        LinePattern(
            "input is not a regular file", "could not open file ... onnx $", "load model from ... file doesn t exist"
        ),
    ),
    DiagnosisRule(
        Reason.CORRUPT_ONNX,
        LinePattern(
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
)

UNREACHABLE = (
    DiagnosisRule(
        Reason.SOURCE_UNAUTHORIZED,
        LinePattern(
            "(gatedrepoerror|cannot access gated repo|trying to access a gated repo)",
            "(401|403) client error",
            "http error (401|403)",
            "(accessdenied|invalidaccesskeyid|signaturedoesnotmatch|expiredtoken|nocredentialserror)",
            "unable to (locate credentials|create ... client check account credentials)",
            "error occurred 403 when calling",
            "does not have storage objects (get|list) access",
            "cannot match credential for path",
            "failed to (stat file|open directory|open text file for read) ... permission denied",
            "(cannot|could not|failed to|unable to) (open|read) ... (onnx|engine|plan|safetensors) permission denied",
        ),
    ),
    DiagnosisRule(
        Reason.SOURCE_NOT_FOUND,
        LinePattern(
            "(repository|entry|revision)notfounderror",
            "404 client error",
            "http error 404",
            "(nosuchbucket|nosuchkey)",
            "error occurred 404 when calling",
            "failed to fetch model no model found",
            "failed to (stat file|open directory|open text file for read|determine modification time)",
            "(directory or file does not exist at|repository path is not a valid directory)",
            "at least one version must be available under the version policy",
            "(version directory is not present|no model version was found|no version is available)",
            "model not found in any model repository",
            "error opening engine file",
            "(no such file or directory|filenotfounderror) ... (onnx|engine|plan|config json) $",
            unless=NOT_PERMITTED,
        ),
    ),
    DiagnosisRule(
        Reason.SOURCE_UNAVAILABLE,
        LinePattern(
            "(incompleteread|chunkedencodingerror|endpointconnectionerror)",
            "httpsconnectionpool ... (max retries exceeded|read timed out)",
            "couldn t connect to https",
            "could not (get metadata for|list contents of directory|connect to the endpoint url)",
            "failed to (get object|download file) at",
            unless=["retrying"],
        ),
    ),
)

GUESSES = (
    DiagnosisRule(
        Reason.CORRUPT_ONNX, LinePattern("failed to parse onnx model from file", "failed to parse the onnx model $")
    ),
    DiagnosisRule(
        Reason.SOURCE_NOT_FOUND,
        LinePattern(
            "(model|models|checkpoint|engine|onnx|repository) ... (does not exist|doesn t exist|no such file)",
            "(could not|cannot|can t|unable to) (find|open) (base path|model|the model|checkpoint|engine file)",
            "(model|engine|onnx|checkpoint) (file|path|directory) ... not found",
            "(engine|onnx|plan) open error",
            "(cannot|could not|failed to|unable to) (open|read|access) ... (onnx|engine|plan) (file|$)",
            "filenotfounderror ... (model|models|checkpoint|engine|engines)",
            "parse_error 101 ... line 1 column 1",  # TensorRT-LLM reads a missing config.json as empty
            unless=NOT_PERMITTED,
        ),
        errors_only=True,
    ),
)
