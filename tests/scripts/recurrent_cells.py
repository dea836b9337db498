"""Models of the cells in tf.contrib.rnn, and of the unrolled tf.contrib.legacy_seq2seq."""

import functools

import tensorflow as tf
from recurrent_data import WITH_EMPTY_ROW, apart, ids, numbers, unsized
from tensorflow.contrib import cudnn_rnn, legacy_seq2seq, rnn
from tensorflow.contrib.rnn.python.ops.core_rnn_cell import _Linear


def unrolled(*cells, inputs=None):
    """Two steps of each cell, so that the second meets the variables and the state of the first."""
    steps = tf.unstack(numbers(2, 4, 3) if inputs is None else inputs)
    return apart(*(functools.partial(rnn.static_rnn, c, steps, dtype=tf.float32) for c in cells))


def block_cells():
    clipped = rnn.LSTMBlockCell(2, 0.5, cell_clip=0.2, use_peephole=True)
    looped = tf.nn.dynamic_rnn(clipped, unsized(numbers(4, 5, 3)), WITH_EMPTY_ROW, dtype=tf.float32)
    return looped, unrolled(
        rnn.LSTMBlockCell(8),
        rnn.GRUBlockCell(8),
        rnn.GRUBlockCellV2(cell_size=2),
        cudnn_rnn.CudnnCompatibleLSTMCell(2),
        cudnn_rnn.CudnnCompatibleGRUCell(2),
    )


def fused_cells():
    inputs, start = numbers(5, 4, 3), (numbers(4, 2), numbers(4, 2) / 2)
    backward = rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(2, 0.5, 0.3, use_peephole=True))
    static, dynamic = (rnn.FusedRNNCellAdaptor(rnn.BasicRNNCell(2), on) for on in (False, True))
    return [
        rnn.LSTMBlockFusedCell(8)(inputs, dtype=tf.float32),
        backward(unsized(inputs, 2), start, sequence_length=WITH_EMPTY_ROW),
        static(inputs[:2], dtype=tf.float32, scope="static"),
        rnn.TimeReversedFusedRNN(dynamic)(tf.unstack(inputs), dtype=tf.float32),
    ]


def lstm_variants():
    coupled = rnn.CoupledInputForgetGateLSTMCell
    return unrolled(
        rnn.LayerNormBasicLSTMCell(8, norm_gain=2.0, norm_shift=0.5),
        rnn.LayerNormBasicLSTMCell(8, 0.5, activation=tf.sin, layer_norm=False),
        rnn.LayerNormBasicLSTMCell(2, layer_norm=False, dropout_keep_prob=tf.constant(1.0)),
        coupled(4, True, None, 2, 0.1, num_unit_shards=2, num_proj_shards=3, state_is_tuple=False),
        coupled(4, layer_norm=True),
    )


def convolutional_cells():
    def model(kind, *extent, **options):
        shapes = {"input_shape": [*extent, 2], "kernel_shape": [2] * len(extent)}
        return unrolled(
            kind(output_channels=2, **shapes, **options), inputs=numbers(2, 2, *extent, 2)
        )

    return apart(
        lambda: model(rnn.Conv1DLSTMCell, 4, use_bias=False),
        lambda: model(rnn.Conv2DLSTMCell, 3, 4, forget_bias=0.5),
        lambda: model(rnn.Conv3DLSTMCell, 2, 3, 2),
    )


def other_cells():
    return unrolled(
        rnn.NASCell(4),
        rnn.NASCell(3, num_proj=2, use_bias=True),
        rnn.UGRNNCell(8, tf.random_normal_initializer(2.0)),
        rnn.SRUCell(4),
        rnn.IndRNNCell(16),
    )


def wrappers():
    class Own(rnn.RNNCell):
        state_size = output_size = 3
        linear = None

        def call(self, inputs, state):
            self.linear = self.linear or _Linear([inputs, state], 3, True, tf.ones_initializer())
            return (tf.tanh(self.linear([inputs, state])),) * 2

    embedded = unrolled(rnn.EmbeddingWrapper(Own(), 20, 4), inputs=ids(20, 2, 4, 1))
    with tf.variable_scope("dense"):
        return embedded, unrolled(
            rnn.InputProjectionWrapper(rnn.BasicRNNCell(2), 4, tf.sin),
            rnn.HighwayWrapper(rnn.BasicRNNCell(3)),
            rnn.HighwayWrapper(rnn.BasicRNNCell(3), False, 0.5),
            rnn.AttentionCellWrapper(rnn.BasicLSTMCell(2), 3),
            rnn.AttentionCellWrapper(rnn.BasicRNNCell(2), 2, 4, 5, 6, state_is_tuple=False),
        )


def static_stack():
    forward, backward = ([rnn.BasicRNNCell(3), rnn.BasicRNNCell(2)] for _ in range(2))
    starts = [numbers(4, 3), numbers(4, 2)]
    steps = tf.unstack(numbers(2, 4, 3))
    return rnn.stack_bidirectional_rnn(
        forward, backward, steps, starts, None, tf.float32, [2, 1, 2, 1]
    )


def _lists():
    return tf.unstack(ids(7, 3, 4)), tf.unstack(ids(6, 2, 4))


def legacy_models():
    vectors, cell = tf.unstack(numbers(2, 4, 3)), functools.partial(rnn.BasicRNNCell, 3)
    sources, targets = _lists()
    projection = numbers(3, 6), numbers(6)
    feeds = tf.constant(True)
    return apart(
        lambda: legacy_seq2seq.basic_rnn_seq2seq(vectors, vectors, cell()),
        lambda: legacy_seq2seq.tied_rnn_seq2seq(vectors, vectors, cell()),
        lambda: legacy_seq2seq.embedding_rnn_seq2seq(
            sources, targets, cell(), 7, 6, 2, None, feeds
        ),
        lambda: legacy_seq2seq.embedding_rnn_seq2seq(
            sources, targets, cell(), 7, 6, 2, projection, True
        ),
        lambda: legacy_seq2seq.embedding_tied_rnn_seq2seq(
            sources, targets, cell(), 7, 2, 6, feed_previous=feeds
        ),
        lambda: legacy_seq2seq.one2many_rnn_seq2seq(
            sources, {"a": targets}, cell(), {"a": cell()}, 7, {"a": 6}, 2, feeds
        ),
    )


def legacy_attention():
    sources, targets = _lists()

    def translate(source, target):
        stack = rnn.MultiRNNCell([rnn.BasicLSTMCell(3)])
        return legacy_seq2seq.embedding_attention_seq2seq(source, target, stack, 7, 6, 2)

    weights = tf.unstack(tf.abs(numbers(2, 4)))
    buckets = legacy_seq2seq.model_with_buckets(
        sources, targets, targets[::-1], weights, [(2, 1), (3, 2)], translate
    )
    return buckets, legacy_seq2seq.embedding_attention_decoder(
        targets,
        numbers(4, 3),
        unsized(numbers(4, 5, 2), 2),
        rnn.BasicRNNCell(3),
        6,
        2,
        num_heads=2,
        output_size=4,
        output_projection=(numbers(4, 6), numbers(6)),
        feed_previous=True,
        initial_state_attention=True,
    )


MODELS = [
    block_cells,
    fused_cells,
    lstm_variants,
    convolutional_cells,
    other_cells,
    wrappers,
    static_stack,
    legacy_models,
    legacy_attention,
]
