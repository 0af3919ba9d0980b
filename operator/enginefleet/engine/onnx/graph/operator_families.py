"""Groups ONNX's operators into the families that the analyses treat alike."""


def family(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These map each element of the first input to one element of the output. Any other input is a parameter.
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
# These keep the values and their order.
RESHAPING = family("Flatten Reshape Squeeze Unsqueeze")
# These only select, repeat or reorder the values of the first input.
DATA_MOVEMENT = RESHAPING | family("Expand Gather GatherElements Identity Slice Split Tile Transpose")
POOLS = family("AveragePool LpPool MaxPool")
RECURRENT = family("GRU LSTM RNN")
# These multiply matrices, and account for most of a model's weights and run time.
PRODUCTS = RECURRENT | family("Attention Conv ConvTranspose DeformConv Einsum Gemm MatMul")
