"""Small graphs that use one op, or a few, in each way that its rule describes.

A case is a function of `x`, a float tensor of shape [rows, 4, 4, 2] with values between 0.1 and
0.9. It returns tensors. They are compared with the whole graph's, and so are their gradients.
"""

import functools
import tempfile

import numpy as np
import tensorflow.compat.v1 as tf
from harness import normal
from tensorflow.core.framework import variable_pb2

from din_parallel.graph import functions, ops

raw = tf.raw_ops
WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
WINDOW_3D = {"ksize": [1, 2, 2, 1, 1], "strides": [1, 2, 2, 1, 1], "padding": "VALID"}


def exists(op):
    return hasattr(raw, op)


def ids(x, count=4):
    return tf.cast(997 * x, tf.int32) % count


def flat(x):
    return tf.reshape(x, [-1, 32])


def constant(*shape):
    return tf.constant(normal(*shape))


def initialised(*shape):
    return tf.Variable(normal(*shape), use_resource=True)


def elementwise(op, x):
    """Any elementwise op, with operands of a type that its definition allows."""
    definition = functions.signature(op, tf.get_default_graph())
    allowed = {attr.name: attr.allowed_values.list.type for attr in definition.attr}
    operands = {}
    for number, argument in enumerate(definition.input_arg):
        types = [argument.type] if argument.type else allowed[argument.type_attr] or [tf.float32]
        y = (x, tf.reverse(x, [1]), tf.reverse(x, [2]))[number]
        if tf.float32 in types:
            operand = y
        elif tf.int32 in types:
            operand = 1 + ids(y)
        elif tf.complex64 in types:
            operand = tf.complex(y, -y)
        else:
            operand = y > 0.5 if tf.bool in types else tf.as_string(y, precision=2)
        operands[argument.name] = [operand, y * y] if argument.number_attr else operand
    special = {
        "AccumulateNV2": {"shape": x.shape},
        "Acosh": {"x": 1 + x},
        "AsString": {"precision": 2},
        "Bucketize": {"boundaries": [0.3, 0.6]},
        "Cast": {"DstT": tf.float64},
        "CheckNumerics": {"message": "x"},
        "CheckNumericsV2": {"message": "x"},
        "ClipByValue": {"clip_value_min": 0.3, "clip_value_max": 0.6},
        "PlaceholderWithDefault": {"shape": x.shape},
        "Polygamma": {"a": tf.ceil(x)},
        "StringToHashBucket": {"num_buckets": 9},
        "StringToHashBucketFast": {"num_buckets": 9},
        "Zeta": {"x": 2 + x},
    }
    result = getattr(raw, op)(**{**operands, **special.get(op, {})})
    parts = [tf.real(result), tf.imag(result)] if result.dtype.is_complex else [result]
    return [tf.stop_gradient(part) for part in parts]


def along_each_axis(function):
    """Along the rows, the op has to combine the ranks' results or gather its input."""
    return lambda x: [function(x, axis) for axis in (0, 1, -1)]


def padded(**options):
    margins = ([[0, 0], [1, 2], [0, 0], [0, 0]], [[1, 0], [0, 0], [0, 1], [0, 0]])
    return lambda x: [tf.pad(x, margin, **options) for margin in margins]


def fused_norm(version, x):
    # In single precision, a mean that dwarfs the spread would leave mostly rounding to compare.
    x = 8 * (x - 0.5)

    def both_ways(training):
        moments = ([], []) if training else (constant(2), 1 + constant(2) ** 2)
        given = {"x": x, "scale": constant(2), "is_training": training, "epsilon": 0.01}
        y, *rest = getattr(raw, f"FusedBatchNorm{version}")(
            offset=constant(2), mean=moments[0], variance=moments[1], **given
        )
        kept = rest[2:] if training else [*moments, *rest[4:]]
        given.update({f"reserve_space_{i}": space for i, space in enumerate(kept, start=1)})
        gradients = getattr(raw, f"FusedBatchNormGrad{version}")(y_backprop=tf.sin(y) / 9, **given)
        return [y, *rest[: 2 * training], *gradients[:3]]

    return [tf.stop_gradient(y) for training in (True, False) for y in both_ways(training)]


def lstm_cell(x):
    given = {"x": flat(x), "cs_prev": x[:, 0, :, 0], "h_prev": x[:, 1, :, 1], "use_peephole": True}
    given.update(w=constant(36, 16), b=constant(16), wci=constant(4), wcf=constant(4))
    given.update(wco=constant(4))
    made = raw.LSTMBlockCell(**given)._asdict()
    h = made.pop("h")
    gradients = raw.LSTMBlockCellGrad(cs_grad=tf.sin(h), h_grad=h, **given, **made)
    return [tf.stop_gradient(y) for y in (h, *gradients)]


def gru_cell(x):
    given = {"x": flat(x), "h_prev": x[:, 1, :, 1], "b_ru": constant(8), "b_c": constant(4)}
    given.update(w_ru=constant(36, 8), w_c=constant(36, 4))
    made = raw.GRUBlockCell(**given)._asdict()
    h = made.pop("h")
    return [tf.stop_gradient(y) for y in (h, *raw.GRUBlockCellGrad(d_h=h, **given, **made))]


def convolution_3d(x):
    kernel = constant(2, 2, 1, 1, 3)
    y = tf.nn.conv3d(x[..., None], kernel, [1] * 5, "VALID")
    return y, tf.stop_gradient(tf.gradients(y * y, kernel)[0])


def second_derivative_of_max_pool(x):
    return tf.gradients(tf.sin(tf.nn.max_pool(x, **WINDOW)), x)


def second_derivatives_of_broadcasts(x):
    others = (0.5, x[:, :1], x[..., :1, :1], constant(1, 4, 1), constant(2), x * x)
    made = [op(x, other) for op in (tf.maximum, tf.minimum, tf.multiply) for other in others]
    return tf.gradients([tf.sin(tf.abs(y)) for y in made], x)


def stretched_axes(x):
    """Where both sizes are 1, TensorFlow names the axis unless the shapes are equal."""
    parts = (x, x[:, :1], x[:, :1] + 1, x[:, :1, :1], x[0], x[0, :1], x[:1, :1], x[0, 0, 0, 0])
    shapes = [tf.shape(part) for part in parts]
    return [raw.BroadcastGradientArgs(s0=a, s1=b) for a in shapes for b in shapes]


def tensor_array_end_to_end(x):
    array = tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x).write(1, x * x)
    halves = tf.TensorArray(tf.float32, 2, dynamic_size=True, infer_shape=False)
    halves = halves.split(x, [1, tf.shape(x)[0] - 1])
    joined = array.concat()
    with tf.control_dependencies([joined]):
        closed = array.close()
    with tf.control_dependencies([closed]):
        return tf.stop_gradient(joined), tf.stop_gradient(halves.read(1)), halves.size()


def stack(x):
    handle = raw.StackV2(max_size=-1, elem_type=tf.float32)
    with tf.control_dependencies([raw.StackPushV2(handle=handle, elem=x)]):
        popped = raw.StackPopV2(handle=handle, elem_type=tf.float32)
    with tf.control_dependencies([popped]):
        closed = raw.StackCloseV2(handle=handle)
    with tf.control_dependencies([closed]):
        return tf.stop_gradient(popped)


def variable_readers(x):
    table, old = initialised(4, 4, 3), tf.Variable(normal(2))
    return (
        raw.ResourceGatherNd(resource=table.handle, indices=ids(x), dtype=tf.float32),
        raw.VariableShape(input=table.handle),
        [tf.is_variable_initialized(variable) for variable in (table, old)],
    )


def picked_in_a_loop(x):
    def body(turn, y):
        places = tf.where(y[:, 0, 0, 0] > 0.5)
        shape = tf.shape(y, out_type=tf.int64)
        return turn + 1, x - tf.scatter_nd(places, tf.sin(tf.gather_nd(y, places)), shape) / 4

    return tf.while_loop(lambda turn, _: turn < 2, body, [0, x])[1]


def variable_of_the_oldest_kind(x):
    old = raw.Variable(shape=[2], dtype=tf.float32)
    value, start = tf.identity(old), tf.assign(old, normal(2))
    names = {"variable_name": old.name, "snapshot_name": value.name}
    definition = variable_pb2.VariableDef(initializer_name=start.op.name, **names)
    tf.add_to_collection(tf.GraphKeys.GLOBAL_VARIABLES, tf.Variable(variable_def=definition))
    return x * value


def serialised_sparse_tensor(x):
    parts = {"sparse_indices": [[0]], "sparse_values": [tf.reduce_sum(x)], "sparse_shape": [3]}
    unpacked = raw.DeserializeSparse(serialized_sparse=raw.SerializeSparse(**parts), dtype=x.dtype)
    return tf.stop_gradient(unpacked.sparse_values)


def scatters(x):
    tables = [
        tf.Variable(normal(size, 2), use_resource=kind) for size in (4, 999) for kind in (0, 1)
    ]
    rows = tf.IndexedSlices(x, ids(x[..., 0]))
    with tf.control_dependencies([table.scatter_add(rows) for table in tables]):
        updates = [table.scatter_sub(tf.IndexedSlices(x * x, rows.indices)) for table in tables]
    with tf.control_dependencies(updates):
        return [tf.stop_gradient(table.read_value() + 0) for table in tables]


def reference_through_a_loop(x):
    """A loop keeps a variable's reference only if it is told to."""
    reference = raw.RefIdentity(input=tf.Variable(normal(2))._ref())
    _, last, y = tf.while_loop(
        lambda turn, *_: turn < 2,
        lambda turn, same, y: (turn + 1, same, y * same),
        [0, reference, x],
        back_prop=False,
    )
    return tf.stop_gradient(y + last)


def printing(x):
    with tf.control_dependencies([tf.print(tf.shape(x))]):
        return tf.Print(x, [tf.shape(x)])


def sparse_product(x):
    rows = tf.shape(x, out_type=tf.int64)[0]
    at = tf.stack([tf.range(rows), tf.range(rows) % 3], 1)
    matrix = tf.SparseTensor(at, x[:, 0, 0, 0], tf.stack([rows, 3]))
    return tf.sparse_tensor_dense_matmul(matrix, constant(3, 5))


def elementwise_function(x):
    return tf.stop_gradient(tf.function(lambda y: y * tf.sigmoid(y), autograph=False)(x))


ELEMENTWISE = {
    op: functools.partial(elementwise, op)
    for op in ops.registered()
    if ops.rule_of(op).elementwise and exists(op)
}
ON_ROWS = {
    "All Any": along_each_axis(
        lambda x, a: [f(x > 0.3, a) for f in (tf.reduce_all, tf.reduce_any)]
    ),
    "ArgMax ArgMin": along_each_axis(lambda x, a: [tf.argmax(x, a), tf.argmin(x, a)]),
    "AvgPool3D": lambda x: tf.nn.avg_pool3d(x[..., None], **WINDOW_3D),
    "BatchMatMul": lambda x: raw.BatchMatMul(x=x, y=tf.sin(x), adj_y=True),
    "BatchMatMulV3": lambda x: raw.BatchMatMulV3(x=x, y=constant(2, 3), Tout=tf.float32),
    "BroadcastGradientArgs": stretched_axes,
    "BroadcastGradientArgs twice": second_derivatives_of_broadcasts,
    "BroadcastTo": lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)),
    "Conv3D": convolution_3d,
    "Cumprod": along_each_axis(tf.cumprod),
    "Cumsum": along_each_axis(tf.cumsum),
    "DepthToSpace SpaceToDepth": lambda x: tf.depth_to_space(tf.sin(tf.space_to_depth(x, 2)), 2),
    "DeserializeSparse": serialised_sparse_tensor,
    "Einsum": lambda x: [
        tf.stop_gradient(raw.Einsum(inputs=[x, tf.sin(x)], equation=equation))
        for equation in ("nijc,nikc->njk", "nijc,nijd->cd", "...c,...d->...cd", "nijc,mijc->nm")
    ],
    "EnsureShape": lambda x: tf.ensure_shape(x, x.shape),
    "ExtractImagePatches": lambda x: tf.stop_gradient(
        tf.extract_image_patches(x, [1, 2, 2, 1], [1] * 4, [1] * 4, "VALID")
    ),
    **{f"FusedBatchNorm{v}": functools.partial(fused_norm, v) for v in ("", "V2", "V3")},
    "Gather": lambda x: raw.Gather(params=constant(4, 3), indices=ids(x)),
    "GatherNd": lambda x: tf.gather_nd(constant(4, 4, 3), ids(x)),
    "GatherV2": lambda x: [tf.gather(x, [3, 0], axis=1), tf.gather(x, [1, 0, 1])],
    "GRUBlockCell": gru_cell,
    "IdentityN": lambda x: tf.identity_n([x, tf.reduce_sum(x), constant(2)]),
    "InTopK": lambda x: raw.InTopK(predictions=flat(x), targets=ids(x[:, 0, 0, 0]), k=9),
    "LogSoftmax": along_each_axis(tf.nn.log_softmax),
    "LRN": lambda x: tf.nn.lrn(x, 1),
    "LSTMBlockCell": lstm_cell,
    "MatrixBandPart": lambda x: [tf.matrix_band_part(y, 1, 0) for y in (x, flat(x))],
    "Max Min": along_each_axis(lambda x, a: [tf.reduce_max(x, a), tf.reduce_min(x, a)]),
    "MaxPool3D": lambda x: tf.nn.max_pool3d(x[..., None], **WINDOW_3D),
    "MaxPoolGradGrad": second_derivative_of_max_pool,
    "MaxPoolWithArgmax": lambda x: tuple(tf.nn.max_pool_with_argmax(x, **WINDOW)),
    "MirrorPad": padded(mode="SYMMETRIC"),
    "PadV2": padded(constant_values=2),
    "PartitionedCall": elementwise_function,
    "Print": printing,
    "Prod": along_each_axis(tf.reduce_prod),
    "Rank": lambda x: raw.Rank(input=x),
    "RefEnter": reference_through_a_loop,
    "ResizeBicubic": lambda x: tf.image.resize_bicubic(x, [6, 5]),
    "ResourceGatherNd": variable_readers,
    "ReverseV2": along_each_axis(lambda x, axis: tf.reverse(x, [axis])),
    "ScatterAdd": scatters,
    "SparseTensorDenseMatMul": sparse_product,
    "SplitV": lambda x: tf.split(x, [1, -1], 1),
    "StackV2": stack,
    "Sum over no axes": lambda x: [f(x, []) for f in (tf.reduce_sum, tf.reduce_mean)],
    "TensorArrayConcatV3": tensor_array_end_to_end,
    "Tile once": lambda x: tf.gradients(tf.sin(tf.tile(x, [1, 1, 2, 1])), x),
    "TopKV2": lambda x: [tf.nn.top_k(flat(x), 3), tf.nn.top_k(x[:, 0, 0, 0], 1)],
    "TruncatedNormal": lambda x: x * tf.truncated_normal(tf.shape(x)),
    "UnsortedSegmentSum": lambda x: tf.unsorted_segment_sum(x, ids(x[..., 0]), 4),
    "Variable": variable_of_the_oldest_kind,
    "Where": picked_in_a_loop,
}


def in_a_loop(function, x):
    """No collective may sit in a loop, so there an op has to work on each rank's term of a sum."""

    def body(turn, total):
        made = tf.nest.flatten(function(tf.reduce_sum(x * tf.cast(turn, x.dtype), 0)))
        weighted = [tf.reduce_sum(y * constant(*y.shape.as_list())) for y in made]
        return turn + 1, tf.add_n([total, *weighted])

    return tf.while_loop(lambda turn, _: turn < 3, body, [1, 0.5], back_prop=False)[1]


def through_gradients(s):
    at = constant(4, 4, 2)
    of_results = "Inv Reciprocal Rsqrt Sigmoid Sqrt Tanh"
    of_features = "LeakyRelu Relu Relu6 Softplus Softsign"
    return [
        [getattr(raw, f"{op}Grad")(y=2 + tf.sin(at), dy=s) for op in of_results.split()],
        [getattr(raw, f"{op}Grad")(gradients=s, features=at) for op in of_features.split()],
        [op(gradients=s, outputs=at) for op in (raw.EluGrad, raw.SeluGrad)],
        [op(x=s, y=tf.round(at)) for op in (raw.DivNoNan, raw.MulNoNan)],
        raw.BiasAddGrad(out_backprop=s),
    ]


# Functions of a sum over the rows, of shape [4, 4, 2].
ON_SUMS = {
    "Add": lambda s: [raw.Add(x=s, y=constant(2)), raw.AddV2(x=constant(2), y=s), 1 - s],
    "BatchMatMul": lambda s: raw.BatchMatMul(x=s, y=constant(4, 2, 3)),
    "BatchMatMulV2": lambda s: raw.BatchMatMulV2(x=constant(3, 4), y=s),
    "BroadcastTo": lambda s: tf.broadcast_to(s, [2, 4, 4, 2]),
    "Cast": lambda s: tf.cast(tf.cast(s, tf.float64), tf.float32),
    "ConcatV2": lambda s: tf.concat([s, constant(1, 4, 2)], 0),
    "ExpandDims Squeeze": lambda s: tf.squeeze(-tf.expand_dims(s, 1), 1),
    "gradients": through_gradients,
    "rearrangements": lambda s: [
        [tf.cumsum(s, 1), tf.reverse(s, [0]), tf.matrix_band_part(s, 1, 0)],
        [tf.diag(s[0, 0]), tf.diag_part(s[..., 0]), tf.gather_nd(s, [[1, 2], [1, 0]])],
        tf.scatter_nd([[5], [0], [5], [2]], s, [6, 4, 2]),
    ],
    "Select": lambda s: [
        tf.where(constant(4) > 0, s, constant(4, 4, 2)),
        tf.where_v2(constant(4, 2) > 0, 1.0, s),
    ],
    "GatherV2": lambda s: tf.gather(s, [3, 3, 0]),
    "MatMul": lambda s: tf.matmul(tf.reshape(s, [16, 2]), constant(2, 3)),
    "Pack": lambda s: tf.stack([constant(4, 4, 2), s]),
    "Pad": lambda s: tf.pad(s, [[1, 0], [0, 0], [0, 2]]),
    "RealDiv": lambda s: s / (2 + constant(2) ** 2),
    "Slice": lambda s: tf.slice(s, [1, 0, 0], [2, 4, 1]),
    "Split": lambda s: [tf.split(s, 2), tf.split(s, [1, 3])],
    "StridedSliceGrad": lambda s: raw.StridedSliceGrad(
        shape=[6, 4, 2], begin=[1], end=[5], strides=[1], dy=s[::-1]
    ),
    "Tile": lambda s: tf.tile(s, [1, 2, 1]),
    "Transpose": tf.transpose,
    "Unpack": tf.unstack,
    "UnsortedSegmentSum": lambda s: tf.unsorted_segment_sum(s, [1, 0, 1, 2], 3),
}


def shape_arithmetic(x):
    shape = tf.shape(x)
    both = tf.stack([shape, 2 * shape])
    return (
        raw.Add(x=shape, y=shape) - raw.AddV2(x=shape, y=0),
        [tf.minimum(shape, shape), tf.maximum(shape, 1), shape[1:] % 3, 4 * -shape // 2],
        [tf.cast(shape, tf.int64), raw.ZerosLike(x=shape), raw.Fill(dims=[2], value=shape[0])],
        [tf.transpose(both), tf.unstack(both), tf.reshape(both, [-1]), tf.slice(shape, [0], [2])],
        [tf.squeeze(tf.expand_dims(shape, 0)), tf.gather(shape, [2, 0]), tf.reduce_prod(shape)],
        [tf.setdiff1d(shape[1:], [4]), tf.invert_permutation(shape[2:] // 2 - 1)],
        tf.dynamic_stitch([[3, 2, 1, 0], [1]], [shape, [7]]),
    )


def files(x):
    """Ops that TensorFlow calls stateless, although only rank 0 may have their files."""
    directory = tempfile.TemporaryDirectory()
    tf.add_to_collection("kept as long as the graph", directory)
    words, numbers = f"{directory.name}/words", f"{directory.name}/numbers"
    np.float32([2]).tofile(numbers)
    with tf.control_dependencies([tf.write_file(words, "a\nb\n")]):
        found = [
            tf.strings.length(tf.read_file(words)),
            tf.size(tf.matching_files(words)),
            raw.GenerateVocabRemapping(
                new_vocab_file=words, old_vocab_file=words, new_vocab_offset=0, num_new_vocab=2
            ).num_present,
            tf.py_func(lambda: 3, [], tf.int64, stateful=False),
            tf.py_function(lambda: 3, [], tf.int64),
            raw.ImmutableConst(dtype=tf.float32, shape=[], memory_region_name=numbers),
        ]
    return [x * tf.cast(number, x.dtype) for number in found]


_NEWER = ("BatchMatMulV3",)
CASES = {
    **ELEMENTWISE,
    **{name: case for name, case in ON_ROWS.items() if name not in _NEWER or exists(name)},
    **{f"{name} on a sum": functools.partial(in_a_loop, f) for name, f in ON_SUMS.items()},
    "files": files,
    "shape arithmetic": shape_arithmetic,
}
