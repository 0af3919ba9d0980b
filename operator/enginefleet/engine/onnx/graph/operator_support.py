"""Finds the operators that no TensorRT release supports, and those that need a plugin, without loading TensorRT."""

import onnx

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_nodes, describe_nodes

# The parsers of TensorRT 10.0 and TensorRT-RTX 1.7 both refuse these operators, and try no plugin for them.
# An operator that some release supports, such as STFT or DeformConv, is left to the runtime's own parser.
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
_CLASSICAL_ML = "ai.onnx.ml"  # trees, SVMs and encoders
_ONNX_RUNTIME_DOMAIN = "com.microsoft"
# ONNX Runtime defines these in the standard domain.
_ONNX_RUNTIME_EXTRAS = {
    *("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "ScaledTanh"),
    "SimplifiedLayerNormalization",
}


def check_operators(model: onnx.ModelProto) -> None:
    unsupported = [
        node
        for node in all_nodes(model)
        if node.domain == _CLASSICAL_ML or (node.domain in _STANDARD and node.op_type in NEVER_IMPORTED)
    ]
    if unsupported:
        raise Failure(Reason.UNSUPPORTED_OPERATOR, f"TensorRT has no {describe_nodes(unsupported)}")


def plugin_nodes(model: onnx.ModelProto) -> str | None:
    """Describes the nodes that only a plugin can run, because neither ONNX, ONNX Runtime nor the model defines them."""
    functions = {(function.domain, function.name) for function in model.functions}

    def is_defined(node: onnx.NodeProto) -> bool:
        if node.domain in _STANDARD and (onnx.defs.has(node.op_type) or node.op_type in _ONNX_RUNTIME_EXTRAS):
            return True
        return node.domain.startswith(_ONNX_RUNTIME_DOMAIN) or (node.domain, node.op_type) in functions

    return describe_nodes(node for node in all_nodes(model) if not is_defined(node)) or None
