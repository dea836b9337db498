"""Kinds of ops. An op in none of the tables here or in `signatures` runs whole, if stateless."""

import re


def _names(text: str) -> frozenset:
    return frozenset(text.split())


# Each output element depends on the same element of each input, after broadcasting.
ELEMENTWISE = _names("""
    Abs AccumulateNV2 Acos Acosh Add AddN AddV2 ApproximateEqual AsString Asin Asinh Atan Atan2
    Atanh BesselI0e BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil
    CheckNumerics CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh DebugGradientIdentity
    Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Igamma Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NotEqual OnesLike PlaceholderWithDefault Polygamma Pow
    PreventGradient Real RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift
    Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot
    Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StopGradient
    StringToHashBucket StringToHashBucketFast StringToNumber Sub Tan Tanh TanhGrad TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta
""")

# Output 0 is input 0.
FORWARDING = _names("""
    Enter Exit Identity NextIteration PlaceholderWithDefault PreventGradient Print Snapshot
    StopGradient Switch
""")

# They read only their inputs' shapes.
MEASURING = _names("Rank Shape ShapeN Size")

# Linear in input 0, and the output is no larger.
LINEAR = _names("ExpandDims Neg Reshape Slice Squeeze StridedSlice Sum Transpose")
# Linear in these inputs taken together, but the output may be larger. Worth it only in a loop.
GROWING = {
    **dict.fromkeys(["BroadcastTo", "GatherV2", "Pad", "SplitV", "Tile", "Unpack"], slice(0, 1)),
    "ConcatV2": slice(0, -1),
    "Pack": slice(None),
    "Split": slice(1, 2),
    "StridedSliceGrad": slice(4, 5),
    "UnsortedSegmentSum": slice(0, 1),
}
# Linear in either input.
BILINEAR = _names("BatchMatMul BatchMatMulV2 MatMul Mul")
ADDING = _names("Add AddN AddV2 Sub")

# They move or name data, and do no arithmetic.
FREE = FORWARDING | MEASURING | _names("""
    Const ExpandDims IdentityN Merge ReadVariableOp Reshape Squeeze StackPopV2 StackPushV2
    TensorArrayReadV3 TensorArrayWriteV3 VarHandleOp Variable VariableV2
""")  # fmt: skip

VARIABLES = _names("VarHandleOp Variable VariableV2")
VARIABLE_READERS = _names("""
    IsVariableInitialized ReadVariableOp ResourceGather ResourceGatherNd VarIsInitializedOp
    VariableShape
""")
OVERWRITING = _names("Assign AssignVariableOp")
# Duplicate indices add up, so rows may be merged before they travel.
ADDING_SCATTERS = _names("ResourceScatterAdd ResourceScatterSub ScatterAdd ScatterSub")

CELL_MAKERS = _names("StackV2 TensorArrayGradV3 TensorArrayV3")
# For each op that stores a tensor for later in the step: the input that holds it.
CELL_WRITERS = {"StackPushV2": 1, "TensorArrayWriteV3": 2, "TensorArrayScatterV3": 2}
CELL_READERS = _names("StackPopV2 TensorArrayGatherV3 TensorArrayReadV3")
# Their tensor is the cell's elements stacked on a new first axis.
CELL_STACKING = _names("TensorArrayGatherV3 TensorArrayScatterV3")
CELL_CONCATENATING = _names("TensorArrayConcatV3 TensorArraySplitV3")

PRINTING = _names("Print PrintV2")

# Stateful, but with no state beyond the step or the variables that they are given.
SELF_CONTAINED = VARIABLES | VARIABLE_READERS | PRINTING | _names("""
    Assert CheckNumerics CheckNumericsV2 StackCloseV2 StackPopV2 StackPushV2 StackV2
    TensorArrayCloseV3 TensorArrayConcatV3 TensorArrayGatherV3 TensorArrayGradV3 TensorArrayReadV3
    TensorArrayScatterV3 TensorArraySizeV3 TensorArraySplitV3 TensorArrayV3 TensorArrayWriteV3
""")  # fmt: skip

# Registered as stateless, though they depend on the process or the host.
HOST_BOUND = _names("""
    EagerPyFunc GenerateVocabRemapping ImmutableConst MatchingFiles PyFuncStateless ReadFile
    WriteFile
""")

FUSED_NORMS = _names("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
FUSED_NORM_GRADIENTS = _names("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
SPARSE_PRODUCT = "SparseTensorDenseMatMul"

SAMPLERS = "Random|TruncatedNormal|Multinomial|Sampler|SampleDistorted|FractionalMaxPool"


def is_sampler(op: str) -> bool:
    return bool(re.search(SAMPLERS, op))
