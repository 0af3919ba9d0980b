"""What can be told of a graph's operators without asking a TensorRT."""

import onnx

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_nodes, describe_nodes

# The parser knows these only to refuse them, and then tries no plugin: in TensorRT 10.0 and in TensorRT-RTX 1.7 alike.
# An operator that some release has, such as STFT or DeformConv, is left to the runtime's own parser.
NEVER_IMPORTED = frozenset(
    {
        *("AffineGrid", "Bernoulli", "CenterCropPad", "Col2Im", "Compress", "DFT", "Det", "ImageDecoder"),
        *("MaxRoiPool", "MaxUnpool", "MelWeightMatrix", "Multinomial", "Unique"),
        *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
        *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
        *("Optional", "OptionalGetElement", "OptionalHasElement"),
        *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase"),
        *("SequenceInsert", "SequenceLength", "SequenceMap", "SplitToSequence"),
        *("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"),
    }
)
_STANDARD = ("", "ai.onnx")
_CLASSICAL = "ai.onnx.ml"  # trees, SVMs and encoders
_ONNX_RUNTIMES_OWN = "com.microsoft"
# ONNX Runtime defines these in the standard domain.
_UNLISTED = {
    *("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "ScaledTanh"),
    "SimplifiedLayerNormalization",
}


def check_operators(model: onnx.ModelProto) -> None:
    lacking = [
        node
        for node in all_nodes(model)
        if node.domain == _CLASSICAL or (node.domain in _STANDARD and node.op_type in NEVER_IMPORTED)
    ]
    if lacking:
        raise Failure(Reason.UNSUPPORTED_OPERATOR, f"TensorRT has no {describe_nodes(lacking)}")


def plugin_nodes(model: onnx.ModelProto) -> str | None:
    """Names the nodes that neither ONNX, ONNX Runtime nor the model defines, and that only a plugin can run."""
    functions = {(function.domain, function.name) for function in model.functions}

    def is_defined(node: onnx.NodeProto) -> bool:
        if node.domain in _STANDARD and (onnx.defs.has(node.op_type) or node.op_type in _UNLISTED):
            return True
        return node.domain.startswith(_ONNX_RUNTIMES_OWN) or (node.domain, node.op_type) in functions

    return describe_nodes(node for node in all_nodes(model) if not is_defined(node)) or None
