"""Graphs drawn by Hypothesis, in which the batch axis moves, merges, repeats and mixes."""

import functools
import itertools
import operator
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
from hypothesis import strategies as st

OPS_IN_A_GRAPH = 10
MOST_FACTORS = 5
STEPS = []


class Value(NamedTuple):
    tensor: tf.Tensor
    # Each axis is a tuple of factors: numbers, "B" for the rows, or "T" for a varying width.
    axes: tuple


def replaced(axes, axis, *new):
    return (*axes[:axis], *new, *axes[axis + 1 :])


def step(function):
    STEPS.append(function)
    return function


class Model:
    def __init__(self, draw, baked_rows, towers=()):
        """`towers` are the lengths of those, or if no rows are baked, their proportions."""
        self.draw = draw
        self.towers = towers
        self.steps = STEPS + [cut_into_towers] * (len(STEPS) // 3 * bool(towers))
        self.numbers = np.random.RandomState(0)
        self.x = tf.placeholder(tf.float64, [baked_rows, None, 3])
        self.ids = tf.placeholder(tf.int32, [baked_rows])
        # A sparse feature, whose entries belong to the rows that `segments` name.
        self.words, self.segments = (tf.placeholder(tf.int32, [None]) for _ in range(2))
        self.flag = tf.placeholder(tf.bool, [])
        shape = tf.shape(self.x)
        self.sizes = {"B": baked_rows or shape[0], "T": shape[1]}
        for length in towers:
            self.sizes[f"tower {length}"] = self.sizes["B"] // sum(towers) * length
        self.values = [
            Value(self.x * self.weights(3), (("B",), ("T",), (3,))),
            Value(tf.gather(self.weights(self.pick([4, 40]), 3), self.ids), (("B",), (3,))),
        ]
        for _ in range(3 * OPS_IN_A_GRAPH):
            if len(self.values) < OPS_IN_A_GRAPH:
                self.grow()

    def pick(self, options):
        return options[self.draw(st.sampled_from(range(len(options))))]

    def flip(self):
        return self.draw(st.booleans())

    def axis_of(self, x):
        return self.pick(range(len(x.axes)))

    def weights(self, *shape):
        return tf.Variable(0.5 * self.numbers.normal(size=shape), use_resource=self.flip())

    def size(self, factors):
        return functools.reduce(operator.mul, (self.sizes.get(f, f) for f in factors), 1)

    def reshape(self, x, axes):
        shape = [self.size(axis) for axis in axes]
        if self.flip():
            shape[self.pick(range(len(shape)))] = -1
        return Value(tf.reshape(x.tensor, shape), axes)

    def partner(self, x):
        return self.pick([other for other in self.values if other.axes == x.axes]).tensor

    def grow(self):
        x = self.pick(self.values[-3:])
        made = self.pick(self.steps)(self, x) if x.axes else None
        if made and len(made.axes) <= 4 and sum(map(len, made.axes)) <= MOST_FACTORS:
            # Nothing more can be made of a scalar.
            self.values.insert(len(self.values) if made.axes else 0, made)


@step
def broadcast(model, x):
    other = model.pick(model.values)
    pairs = list(zip(x.axes[::-1], other.axes[::-1]))
    if len(other.axes) <= len(x.axes) and all(b in (a, (1,)) for a, b in pairs):
        combine = model.pick([tf.add, tf.subtract, tf.multiply, tf.squared_difference])
        return Value(tf.tanh(combine(x.tensor, other.tensor)), x.axes)


@step
def dense(model, x):
    if all(isinstance(factor, int) for factor in x.axes[-1]):
        kernel = model.weights(model.size(x.axes[-1]), 2)
        product = tf.tensordot(x.tensor, kernel, [[len(x.axes) - 1], [0]])
        return Value(tf.tanh(product + model.weights(2)), (*x.axes[:-1], (2,)))


@step
def sparse_feature(model, _):
    table = model.weights(model.pick([4, 40]), 3)
    if model.flip():
        pool = model.pick([tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n])
        return Value(pool(table, model.words, model.segments), (("B",), (3,)))
    entries = tf.tanh(tf.gather(table, model.words) * model.weights(3))
    return Value(
        model.pick([tf.segment_sum, tf.segment_mean])(entries, model.segments), (("B",), (3,))
    )


@step
def matrix_of_weights(model, _):
    """Whatever is then made of it has no batch in it."""
    rows = model.pick([2, 5])
    return Value(tf.sin(model.weights(rows, 3)), ((rows,), (3,)))


@step
def gram(model, x):
    if len(x.axes) >= 2:
        first = model.flip()
        product = tf.matmul(x.tensor, model.partner(x), transpose_a=first, transpose_b=not first)
        return Value(tf.tanh(product / 4), (*x.axes[:-2], *[x.axes[-1 if first else -2]] * 2))


@step
def transpose(model, x):
    order = model.draw(st.permutations(range(len(x.axes))))
    return Value(tf.transpose(x.tensor, order), tuple(x.axes[axis] for axis in order))


@step
def merge_axes(model, x):
    axis = model.axis_of(x)
    if axis:
        return model.reshape(
            x, (*x.axes[: axis - 1], x.axes[axis - 1] + x.axes[axis], *x.axes[axis + 1 :])
        )


@step
def regroup(model, x):
    factors = [factor for axis in x.axes for factor in axis]
    if model.flip():
        factors = model.draw(st.permutations(factors))
    cut = model.pick(range(len(factors)))
    return model.reshape(x, tuple(tuple(part) for part in (factors[:cut], factors[cut:]) if part))


@step
def reduce(model, x):
    axis, keep = model.axis_of(x), model.flip()
    reduction = model.pick([tf.reduce_sum, tf.reduce_mean, tf.reduce_logsumexp])
    return Value(reduction(x.tensor, axis, keep), replaced(x.axes, axis, *[(1,)] * keep))


@step
def along_an_axis(model, x):
    axis = model.axis_of(x)
    function = model.pick([tf.cumsum, tf.nn.l2_normalize, lambda t, axis: tf.reverse(t, [axis])])
    return Value(function(tf.sigmoid(x.tensor), axis), x.axes)


@step
def join(model, x):
    axis, parts = model.axis_of(x), [x.tensor, model.partner(x)]
    if model.flip():
        return Value(tf.stack(parts, axis), replaced(x.axes, axis, (2,), x.axes[axis]))
    return Value(tf.concat(parts, axis), replaced(x.axes, axis, (2, *x.axes[axis])))


@step
def repeat(model, x):
    axis, times = model.axis_of(x), model.pick([2, "B", "T"])
    if model.flip():
        x = Value(tf.expand_dims(x.tensor, axis), replaced(x.axes, axis, (), x.axes[axis]))
    multiples = replaced([1] * len(x.axes), axis, model.size([times]))
    return Value(tf.tile(x.tensor, multiples), replaced(x.axes, axis, (times, *x.axes[axis])))


@step
def index(model, x):
    axis = model.axis_of(x)
    before = (slice(None),) * axis
    if model.flip():
        return Value(x.tensor[(*before, model.pick([0, -1]))], replaced(x.axes, axis))
    margins = replaced([[0, 0]] * len(x.axes), axis, [1, 0])
    return Value(tf.pad(x.tensor, margins)[(*before, slice(None, -1))], x.axes)


@step
def halve(model, x):
    axis = model.axis_of(x)
    if x.axes[axis][:1] == (2,):
        first, second = tf.split(x.tensor, 2, axis)
        return Value(first * tf.cos(second), replaced(x.axes, axis, x.axes[axis][1:] or (1,)))


def cut_into_towers(model, x):
    """The result is one tower, or some of them end to end."""
    axis = next((axis for axis, factors in enumerate(x.axes) if factors[:1] == ("B",)), None)
    if axis is None:
        return None
    factors = [(f"tower {length}", *x.axes[axis][1:]) for length in model.towers]
    sizes, total = [*map(model.size, factors)], model.size(x.axes[axis])
    ends = [*itertools.accumulate([0, *sizes])]
    before, after = [0] * axis, [0] * (len(x.axes) - axis - 1)

    def part(index):
        start, stop = ends[index : index + 2]
        way = model.pick(["split", "slice", "index"])
        if way == "split":
            lengths = replaced(sizes, model.pick(range(len(sizes))), -1) if model.flip() else sizes
            return tf.split(x.tensor, list(lengths), axis)[index]
        if way == "slice":
            size = -1 if stop is ends[-1] and model.flip() else sizes[index]
            everything = [-1] * len(x.axes)
            return tf.slice(x.tensor, [*before, start, *after], replaced(everything, axis, size))
        start -= total * model.flip()
        stop = stop - total * model.flip() if index + 1 < len(sizes) else model.pick([None, stop])
        return x.tensor[(*[slice(None)] * axis, slice(start, stop))]

    order = model.draw(st.permutations(range(len(sizes))))
    if model.flip():
        return Value(part(order[0]), replaced(x.axes, axis, factors[order[0]]))
    return Value(tf.concat([tf.sin(part(index) + index) for index in order], axis), x.axes)


@step
def noise(model, x):
    measured = tf.shape(x.tensor)
    shape = model.pick([measured, [model.size(axis) for axis in x.axes]])
    draw = model.pick([tf.random_uniform, tf.random_normal, tf.truncated_normal])
    return Value(x.tensor * draw(shape, dtype=tf.float64), x.axes)


@step
def normalise(model, x):
    images = tf.reshape(tf.cast(x.tensor, tf.float32), [tf.shape(x.tensor)[0], -1, 1, 1])
    scale, offset = (tf.cast(model.weights(1), tf.float32) for _ in range(2))
    result, mean, _ = tf.nn.fused_batch_norm(images, scale, offset, epsilon=0.5)
    return Value(tf.reshape(tf.cast(result + mean, tf.float64), tf.shape(x.tensor)), x.axes)


@step
def shapes_as_numbers(model, x):
    count = tf.cast(tf.shape(x.tensor)[model.axis_of(x)], tf.float64)
    return Value(x.tensor / count + tf.fill(tf.shape(x.tensor), 1 / count), x.axes)


@step
def branch(model, x):
    other = model.partner(x)
    taken = model.pick([tf.sin, tf.ones_like, lambda t: t - tf.reduce_mean(t) / 2])
    return Value(tf.cond(model.flag, lambda: taken(x.tensor), lambda: x.tensor * other), x.axes)


@step
def loop(model, x):
    scale, other = model.weights(), model.partner(x)
    mix = model.pick([tf.identity, tf.identity, tf.reduce_mean])
    first = model.pick([tf.identity, tf.zeros_like])(other)
    _, last = tf.while_loop(
        lambda turn, _: turn < model.sizes["T"],
        lambda turn, state: (turn + 1, tf.tanh(scale * mix(state) + x.tensor)),
        [0, first],
        [tf.TensorShape([]), tf.TensorShape(None)],
    )
    last.set_shape([None] * len(x.axes))
    return Value(last, x.axes)


@step
def scan(model, x):
    scale = model.weights()
    return Value(tf.scan(lambda state, item: tf.tanh(scale * state + item), x.tensor), x.axes)


def _clipped_with_momentum(loss):
    pairs = tf.train.GradientDescentOptimizer(0).compute_gradients(loss)
    gradients, variables = zip(*(pair for pair in pairs if pair[0] is not None))
    limited, _ = tf.clip_by_global_norm(gradients, 0.5)
    return tf.train.MomentumOptimizer(0.05, 0.5).apply_gradients(zip(limited, variables))


UPDATES = [
    lambda loss: tf.train.GradientDescentOptimizer(0.05).minimize(loss),
    lambda loss: tf.train.AdamOptimizer(0.01, epsilon=1e-3).minimize(loss),
    _clipped_with_momentum,
]
