"""Rules for a graph that TensorRT's ONNX parser or its network validation refuses."""

from enginefleet.diagnosis import outcomes
from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import SKIPPED, DiagnosisRule

_PARSE_FAILED = LinePattern("failed to parse onnx", "parsing model failed", "while parsing node number")
_QUANTISING = "(quantizelinear|dequantizelinear|quantdequantlinearhelper|importquantizelinear|importdequantizelinear)"
_INTEGER_OPERATOR = (
    "(dynamicquantizelinear|matmulinteger|convinteger|qlinearconv|qlinearmatmul|qlinearadd|qlinearmul|qgemm"
    "|dynamicquantizematmul|matmulintegertofloat|matmulnbits|qattention)"
)
_LAYER = (
    "i(activation|assertion|cast|concatenation|condition|conditionaloutput|ifconditionaloutput|constant|convolution"
    "|cumulative|deconvolution|einsum|elementwise|fill|fullyconnected|gather|gridsample|identity|iterator|loopoutput"
    "|matrixmultiply|nms|normalization|onehot|padding|parametricrelu|pooling|recurrence|reduce|resize|scale|scatter"
    "|select|shuffle|slice|softmax|squeeze|topk|unary|unsqueeze)layer"
)

UNSUPPORTED = (
    DiagnosisRule(
        Reason.UNSUPPORTED_QUANTIZATION,
        LinePattern(
            "only supports symmetric quantization",
            "(shiftisallzeros|non-zero zero point is not supported|supports only zero shifts)",
            "only allows ... quantization",
            "scale coefficients must all be positive",
            "number of scales is not equal to the number of output channels",
            "scale and zero point must have the same",
            f"{_QUANTISING} ... (assertion failed|invalid_node|unsupported_node|invalid node)",
            f"(while parsing node number|invalid node|in function) ... {_QUANTISING}",
            f"(while parsing node number|in node|for op|find plugin|invalid node) ... {_INTEGER_OPERATOR}",
            "(quantize|dequantize|iquantize|idequantize|dynamicquantize)layer ... (only|must|cannot)",
            "(superfluous|missing) (iquantizelayer|idequantizelayer|dequantization layer)",
            "(quantize|dequantize|quantizelinear|dequantizelinear) ... has type ... but must have type",
            "(unsupported|unknown) ... (quantized|quantization|quant_algo)",
            "(quantization|quant_algo) ... (is|are) not supported",
            "(qdqgraphoptimizer|qdqoptimizer)",
            "(block|sub-byte) quantization ... (not supported|requires|must)",
            "quantization to int4 is not supported",
            "(input and kernel weights|2nd input to a weighted-layer) ... (quantized|dq)",
            "calibration failure occurred with no scaling factors",
            "int8 ... (no calibrator|without calibrator|not configured in the builder)",
            "(no|missing|without) ... (dynamic range|scale and zero-point) ... (int8|tensor)",
            "multi-input conv for explicit precision",
        ),
        errors_only=True,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    DiagnosisRule(
        Reason.UNSUPPORTED_DATA_TYPE,
        LinePattern(
            "unsupported (onnx|) (data type|datatype)",
            "found unsupported (datatype|input type)",
            "failed to convert onnx (date|data) type",
            "unsupported_node_datatype",
            "convertdtype ... (failed|dtype)",
            "(does not|doesn t) support (uint8|bool|int32|int64|double) (types|type|input|inputs)",
            "does not support the given operator ... input data type",
            "only (float|float32|fp16) ... (is|are|inputs outputs) supported",
            "(uint8|int64|bool) ... (only supported for|not supported for|must be a) network (i o|input|inputs)",
            "invalid weights type",
            "has type ... but must have type",
            unless=["pre sm"],
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.VERSION_CONFLICT,
        LinePattern(
            "only supports tensorrt inetworkdefinitions with an explicit batch dimension",
            "network must have explicit batch",
            "unsupported model ir version",
            "unknown model file format version",
            "condition config getflag builderflag (kfp16|kbf16|kint8|kfp8|kint4|kfp4)",  # where types are strict
            "only guarantees support for models stamped with official released onnx opset",
        ),
        errors_only=True,
    ),
    # The parser's code 8 usually blames an operator, but here it blames the graph's own input.
    DiagnosisRule(
        Reason.INVALID_GRAPH, LinePattern("addinput ... (parameter check failed|condition)"), errors_only=True
    ),
    DiagnosisRule(
        Reason.UNSUPPORTED_OPERATOR,
        LinePattern(
            "plugin not found are the plugin name",
            "(import|check)fallbackpluginimporter",
            "plugin was not found in the plugin registry",
            "no (importer|checker) registered for op",
            "unsupported_node(|_attr|_input|_shape|_dynamic)",
            "(unsupported|unknown) (onnx|) (operator|op type)",
            "(unsupported operation|could not parse layer type)",
            "(operator|op) ... (is not supported|is unsupported) (by|in) (tensorrt|tensorrt-rtx)",
            "(plugins are|plugin is) not supported",
            "no op registered for",
            "is not a registered function op",
            "unsupportedoperator(error|exception)",
            "exporting the operator ... is not supported",
            "not_implemented could not find an implementation for",
            "no converter registered for op",
            "^ 8 assertion failed",
            "in function ... 8 assertion failed",
            "(this version of|assertion failed ...) tensorrt (does not support|doesn t support|only supports)",
            "(must|must be|required to be) (an|a) initializer",
            "assertion failed ... (is_weights|is_tensor)",
            "(k|rank|dimensions) ... exceeds the maximum (value allowed|supported)",
            unless=["attempting to (import|check) as plugin"],
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.UNSUPPORTED_OPERATOR,
        LinePattern("no (importer|checker) registered for op", "(could not|cannot) find plugin"),
        hint=True,
        given=_PARSE_FAILED,
        resolved_by=LinePattern("successfully created plugin"),
    ),
)

SHAPES = (
    DiagnosisRule(
        Reason.TENSOR_TOO_LARGE,
        LinePattern(
            "(volume|volumes) ... (exceeds|exceed) (2|2147483647|2147483648|int32_max|the limit|range of)",
            "(exceeds|exceed) the maximum supported element count",
            "tensor ... (exceeds|more than) (2 31|2147483647|int32_max)",
            "volume of (a|the|) tensor ... (too large|too big|exceeds)",
            "(volume|dimensions) ... (too large|out of range) for int32_t",
            "assertion ... volume ... (numeric_limits|int32_max|kmax_tensor_size|max_tensor_size)",
            "(region|tensor) ... (volume overflow|size overflow|is too large)",
            unless=SKIPPED,
        ),
        errors_only=True,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    DiagnosisRule(
        Reason.MISSING_OPTIMIZATION_PROFILE,
        LinePattern(
            "no optimization profile(|s) (has|have) been defined",
            "missing dimensions in profile",
            "profile is missing values for shape",
            "dynamic shape inputs ... (no profile|associated profiles)",
            "have no associated shape profiles",
            "(dynamic shape|shape tensor) must have optimization profile",
            "does not have shapes set in this profile",
        ),
    ),
    DiagnosisRule(
        Reason.INVALID_PROFILE,
        LinePattern(
            "in profile ... does not match network definition",
            "number of dimensions is ... but profile",
            "profile ... but (tensor|input) has",
            "profile(|s) (must|) satisfy min opt max",
            "(kmin|kopt|kmax) values for profile ... violate shape constraints",
            "profile (kmin|kopt|kmax) values are not self-consistent",
            "(kmin|kopt|kmax) dimensions in profile ... but input has static dimensions",
            "contradictory ioptimizationprofile",
            "invalid optimization profile(|s) for input",
            "(optimization|) profile is (invalid|not valid)",
            "profile isvalid",
            "optimizationprofile ... setdimensions",
            "ioptimizationprofile (setdimensions|setshapevalues|setshapevaluesv2)",
            "shape values set for non-shape input in profile",
            "invalid inputs were provided to the optimization profile",
            "static model does not take explicit shapes",
            "cannot find input tensor with name",
            "invalid tensor names found in --shapes",
        ),
    ),
)

INVALID = (
    DiagnosisRule(
        Reason.INVALID_GRAPH,
        LinePattern(
            "(invalid_graph|unsupported_graph|invalid_node|invalid node)",
            "^ (5|6|7) (assertion failed|invalid node)",
            "(topologically sorted|sort the model topologically|toposort|graph contains a cycle|contains cycle)",
            "(single static assignment|output name is not unique|found duplicate|duplicate tensor name)",
            "(node input|output tensor) was not registered",
            "is not (a graph input initializer or|) output of (any|a) previous (node|nodes)",
            "(this is an invalid model|shapeinferenceerror|typeinferenceerror|checker validationerror)",
            "has no shape specified",
            "type parameter ... bound to different types",
            "(size mismatch when importing initializer|nested structures that exceed)",
            "must have same (number of dimensions|input types)",
            "(dimensions|shapes) (are|) not (compatible|conformable)",
            "(broadcast rules|broadcast dimensions must|cannot broadcast|incompatible types)",
            "(reshape changes volume|reshape would change volume|reshaping failed|volume mismatch)",
            "concat input tensors must have",
            "(mismatching dimensions|wildcard has infinite number of solutions|could not compute dimensions)",
            "(kernel|bias|shift|scale) weights has count",
            "(cannot be used to compute a shape tensor|shape tensor must have build-time extent)",
            "(layer|network) ... failed validation",
            "(symbolicshapeanalyzer|graphshapeanalyzer|shapecontext|shapecompiler) ... error code (4|9)",
            "error code 4 shape error",
            f"{_LAYER} ... (must|cannot|requires|has|mismatch|not)",
            unless=[*SKIPPED, "(executioncontext|iexecutioncontext|shapemachine)"],
        ),
        errors_only=True,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
)

GUESSES = (
    DiagnosisRule(
        Reason.UNSUPPORTED_OPERATOR,
        LinePattern("while parsing node number", "--- begin node ---", "(builtin_op_importers|onnxopimporters) cpp"),
        errors_only=True,
    ),
    # TensorRT's code 4 is an invalid configuration. A parser that gave up leaves a network without outputs.
    DiagnosisRule(
        Reason.INVALID_GRAPH,
        LinePattern(
            "network must have at least one output",
            "network validation failed",
            "(network cpp|layers cpp|inetworkdefinition) ... (parameter check failed|error code)",
            "parameter check failed at ... (network|layers) (cpp|h)",
            "error code 4 (internal error|miscellaneous|api usage error)",
            unless=["(executioncontext|iexecutioncontext|runtime|iruntime|plugin)"],
        ),
        errors_only=True,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
)
