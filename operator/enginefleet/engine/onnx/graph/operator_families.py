"""ONNX's operators, in the families that the analysis treats alike."""


def family(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Each value of the first input gives one value in the same place. Any other input is a setting.
POINTWISE = family("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh DequantizeLinear Dropout Elu
    Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not QuantizeLinear
    RandomNormalLike RandomUniformLike Bernoulli Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Swish Tan Tanh ThresholdedRelu""")
BROADCASTING = family("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod
    Mul Or Pow PRelu Sub Sum Where Xor""")
REDUCTIONS = family("""
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""")
SOFTMAXES = family("Hardmax LogSoftmax Softmax")
NORMS = family("""
    GroupNormalization InstanceNormalization LayerNormalization LpNormalization LRN MeanVarianceNormalization
    RMSNormalization""")
# The same values in the same order.
RESHAPING = family("Flatten Reshape Squeeze Unsqueeze")
# Values of the first input, perhaps fewer or more often.
DATA_MOVEMENT = RESHAPING | family("Expand Gather GatherElements Identity Slice Split Tile Transpose")
POOLS = family("AveragePool LpPool MaxPool")
RECURRENT = family("GRU LSTM RNN")
# Where a model's weights and its time are.
PRODUCTS = RECURRENT | family("Attention Conv ConvTranspose DeformConv Einsum Gemm MatMul")
