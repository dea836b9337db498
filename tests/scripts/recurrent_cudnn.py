"""Models of tf.contrib.cudnn_rnn.

Its layers need a GPU on TensorFlow 1.15. So there they only give their names and shapes, and
contrib's own conversion turns cuDNN's weights into those of the cells that it calls compatible.
"""

import numpy as np
import tensorflow as tf
from recurrent_data import LENGTHS, numbers, unsized
from tensorflow.contrib import cudnn_rnn, rnn

UNITS = 4
CELLS = {
    "CudnnLSTM": lambda: cudnn_rnn.CudnnCompatibleLSTMCell(UNITS),
    "CudnnGRU": lambda: cudnn_rnn.CudnnCompatibleGRUCell(UNITS),
    "CudnnRNNTanh": lambda: rnn.BasicRNNCell(UNITS),
    "CudnnRNNRelu": lambda: rnn.BasicRNNCell(UNITS, tf.nn.relu),
}


def with_cells(kind, direction, inputs, start=None, lengths=None):
    """What a layer of depth 2 computes, from variables that have the canonical names."""
    count = 4 if direction == "bidirectional" else 2
    cells, starts = [CELLS[kind]() for _ in range(count)], None
    if start is not None:
        starts = [[part[n] for part in start] for n in range(count)]
        starts = [rnn.LSTMStateTuple(*s[::-1]) if len(s) == 2 else s[0] for s in starts]
    if count == 2:
        outputs, finals = tf.nn.dynamic_rnn(
            rnn.MultiRNNCell(cells),
            inputs,
            lengths,
            starts and tuple(starts),
            tf.float32,
            time_major=True,
        )
    else:
        ways = [cells[::2], cells[1::2], inputs, *([starts[::2], starts[1::2]] if starts else [])]
        outputs, *finals = rnn.stack_bidirectional_dynamic_rnn(
            *ways, dtype=tf.float32, sequence_length=lengths, time_major=True
        )
        finals = [final for pair in zip(*finals) for final in pair]
    return outputs, tuple(tf.stack(p) for p in zip(*[tf.nest.flatten(f)[::-1] for f in finals]))


def original(kind, direction, inputs, *rest):
    with tf.Graph().as_default():
        layer = getattr(cudnn_rnn, kind)(2, UNITS, direction=direction)
        layer(tf.zeros([5, 4, 3]))
    shapes = layer.canonical_weight_shapes + layer.canonical_bias_shapes
    count, sizes = len(layer.canonical_weight_shapes), [np.prod(shape) for shape in shapes]
    makers = [layer._kernel_initializer] * count + [layer._bias_initializer] * count
    first = tf.concat([tf.reshape(make(s), [-1]) for make, s in zip(makers, shapes)], 0)
    flat = tf.get_variable(layer.kernel.op.name, initializer=first)
    pieces = list(map(tf.reshape, tf.split(flat, sizes), shapes))
    convert = layer.saveable.format_converter._cu_canonical_to_tf_canonical
    kernels, biases = convert(pieces[:count], pieces[count:])
    canonical = dict(zip([spec.name for spec in layer.saveable.specs], kernels + biases))
    with tf.variable_scope(
        layer.scope_name, custom_getter=lambda getter, name, **_: canonical[name]
    ):
        return with_cells(kind, direction, inputs, *rest), canonical


def model(kind, direction, states=0, lengths=None):
    count = 4 if direction == "bidirectional" else 2
    start = tuple(numbers(count, 4, UNITS) / (n + 1) for n in range(states)) or None
    inputs = unsized(numbers(5, 4, 3), 2)
    if tf.__version__.startswith("1."):
        results, canonical = original(kind, direction, inputs, start, lengths)
    else:
        layer = getattr(cudnn_rnn, kind)(2, UNITS, direction=direction)
        results = layer(inputs, start, lengths)
        canonical = {spec.name: spec.tensor for spec in layer.saveable.specs}
    return results, canonical, tf.constant([ord(letter) for letter in "".join(sorted(canonical))])


def cudnn_lstm():
    return model("CudnnLSTM", "bidirectional", 2, LENGTHS)


def cudnn_gru():
    return model("CudnnGRU", "unidirectional", 1)


def cudnn_plain():
    return model("CudnnRNNTanh", "unidirectional"), model("CudnnRNNRelu", "unidirectional")


MODELS = [cudnn_lstm, cudnn_gru, cudnn_plain]
