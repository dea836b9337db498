"""Seeded random graphs, in which the batch axis moves, merges, repeats and mixes.

RANDOM_GRAPHS=FIRST:LAST in the environment picks other seeds.
"""

import functools
import operator
import os
from typing import NamedTuple

import tensorflow as tf
from harness import CASES, main, random, sgd, start

OPS_IN_A_GRAPH = 10
MOST_FACTORS = 5
RULES = []


class Value(NamedTuple):
    tensor: tf.Tensor
    # Each axis is a tuple of factors: numbers, "B" for the rows, or "T" for a varying width.
    axes: tuple


def pick(options):
    return options[random.randint(len(options))]


def axis_of(x):
    return random.randint(len(x.axes))


def replaced(axes, axis, *new):
    return (*axes[:axis], *new, *axes[axis + 1 :])


def weights(*shape):
    return tf.Variable(0.5 * random.normal(size=shape), use_resource=random.rand() < 0.5)


def rule(function):
    RULES.append(function)
    return function


class Model:
    def __init__(self, baked_rows):
        self.x = tf.placeholder(tf.float64, [baked_rows, None, 3])
        self.ids = tf.placeholder(tf.int32, [baked_rows])
        self.flag = tf.placeholder(tf.bool, [])
        shape = tf.shape(self.x)
        self.sizes = {"B": baked_rows or shape[0], "T": shape[1]}
        self.values = [
            Value(self.x * weights(3), (("B",), ("T",), (3,))),
            Value(tf.gather(weights(pick([4, 40]), 3), self.ids), (("B",), (3,))),
        ]

    def size(self, factors):
        return functools.reduce(operator.mul, (self.sizes.get(f, f) for f in factors), 1)

    def reshape(self, x, axes):
        shape = [self.size(axis) for axis in axes]
        if random.rand() < 0.5:
            shape[random.randint(len(shape))] = -1
        return Value(tf.reshape(x.tensor, shape), axes)

    def partner(self, x):
        return pick([other for other in self.values if other.axes == x.axes]).tensor

    def grow(self):
        x = pick(self.values[-3:])
        made = pick(RULES)(self, x) if x.axes else None
        if made and len(made.axes) <= 4 and sum(map(len, made.axes)) <= MOST_FACTORS:
            self.values.append(made)


@rule
def broadcast(model, x):
    other = pick(model.values)
    pairs = list(zip(x.axes[::-1], other.axes[::-1]))
    if len(other.axes) <= len(x.axes) and all(b in (a, (1,)) for a, b in pairs):
        combine = pick([tf.add, tf.subtract, tf.multiply, tf.squared_difference])
        return Value(tf.tanh(combine(x.tensor, other.tensor)), x.axes)


@rule
def dense(model, x):
    if all(isinstance(factor, int) for factor in x.axes[-1]):
        kernel = weights(model.size(x.axes[-1]), 2)
        product = tf.tensordot(x.tensor, kernel, [[len(x.axes) - 1], [0]])
        return Value(tf.tanh(product + weights(2)), (*x.axes[:-1], (2,)))


@rule
def gram(model, x):
    if len(x.axes) >= 2:
        first = random.rand() < 0.5
        product = tf.matmul(x.tensor, model.partner(x), transpose_a=first, transpose_b=not first)
        return Value(tf.tanh(product / 4), (*x.axes[:-2], *[x.axes[-1 if first else -2]] * 2))


@rule
def transpose(model, x):
    order = random.permutation(len(x.axes))
    return Value(tf.transpose(x.tensor, order), tuple(x.axes[axis] for axis in order))


@rule
def merge_axes(model, x):
    axis = axis_of(x)
    if axis:
        return model.reshape(
            x, (*x.axes[: axis - 1], x.axes[axis - 1] + x.axes[axis], *x.axes[axis + 1 :])
        )


@rule
def regroup(model, x):
    factors = [factor for axis in x.axes for factor in axis]
    if random.rand() < 0.3:
        random.shuffle(factors)
    cut = random.randint(len(factors))
    return model.reshape(x, tuple(tuple(part) for part in (factors[:cut], factors[cut:]) if part))


@rule
def reduce(model, x):
    axis, keep = axis_of(x), random.rand() < 0.5
    reduction = pick([tf.reduce_sum, tf.reduce_mean, tf.reduce_logsumexp])
    return Value(reduction(x.tensor, axis, keep), replaced(x.axes, axis, *[(1,)] * keep))


@rule
def along_an_axis(model, x):
    axis = axis_of(x)
    function = pick([tf.cumsum, tf.nn.l2_normalize, lambda t, axis: tf.reverse(t, [axis])])
    return Value(function(tf.sigmoid(x.tensor), axis), x.axes)


@rule
def join(model, x):
    axis, parts = axis_of(x), [x.tensor, model.partner(x)]
    if random.rand() < 0.5:
        return Value(tf.stack(parts, axis), replaced(x.axes, axis, (2,), x.axes[axis]))
    return Value(tf.concat(parts, axis), replaced(x.axes, axis, (2, *x.axes[axis])))


@rule
def repeat(model, x):
    axis, times = axis_of(x), pick([2, "B", "T"])
    if random.rand() < 0.5:
        x = Value(tf.expand_dims(x.tensor, axis), replaced(x.axes, axis, (), x.axes[axis]))
    multiples = replaced([1] * len(x.axes), axis, model.size([times]))
    return Value(tf.tile(x.tensor, multiples), replaced(x.axes, axis, (times, *x.axes[axis])))


@rule
def index(model, x):
    axis = axis_of(x)
    before = (slice(None),) * axis
    if random.rand() < 0.5:
        return Value(x.tensor[(*before, pick([0, -1]))], replaced(x.axes, axis))
    margins = replaced([[0, 0]] * len(x.axes), axis, [1, 0])
    return Value(tf.pad(x.tensor, margins)[(*before, slice(None, -1))], x.axes)


@rule
def halve(model, x):
    axis = axis_of(x)
    if x.axes[axis][:1] == (2,):
        first, second = tf.split(x.tensor, 2, axis)
        return Value(first * tf.cos(second), replaced(x.axes, axis, x.axes[axis][1:] or (1,)))


@rule
def noise(model, x):
    measured = tf.shape(x.tensor)
    shape = pick([measured, [model.size(axis) for axis in x.axes]])
    draw = pick([tf.random_uniform, tf.random_normal, tf.truncated_normal])
    return Value(x.tensor * draw(shape, dtype=tf.float64), x.axes)


@rule
def normalise(model, x):
    images = tf.reshape(tf.cast(x.tensor, tf.float32), [tf.shape(x.tensor)[0], -1, 1, 1])
    scale, offset = (tf.cast(weights(1), tf.float32) for _ in range(2))
    result, mean, _ = tf.nn.fused_batch_norm(images, scale, offset, epsilon=0.5)
    return Value(tf.reshape(tf.cast(result + mean, tf.float64), tf.shape(x.tensor)), x.axes)


@rule
def shapes_as_numbers(model, x):
    count = tf.cast(tf.shape(x.tensor)[axis_of(x)], tf.float64)
    return Value(x.tensor / count + tf.fill(tf.shape(x.tensor), 1 / count), x.axes)


@rule
def branch(model, x):
    other = model.partner(x)
    taken = pick([tf.sin, tf.ones_like, lambda t: t - tf.reduce_mean(t) / 2])
    return Value(tf.cond(model.flag, lambda: taken(x.tensor), lambda: x.tensor * other), x.axes)


@rule
def loop(model, x):
    scale, other = weights(), model.partner(x)
    mix = pick([tf.identity, tf.identity, tf.reduce_mean])
    first = pick([tf.identity, tf.zeros_like])(other)
    _, last = tf.while_loop(
        lambda turn, _: turn < model.sizes["T"],
        lambda turn, state: (turn + 1, tf.tanh(scale * mix(state) + x.tensor)),
        [0, first],
        [tf.TensorShape([]), tf.TensorShape(None)],
    )
    last.set_shape([None] * len(x.axes))
    return Value(last, x.axes)


@rule
def scan(model, x):
    scale = weights()
    return Value(tf.scan(lambda state, item: tf.tanh(scale * state + item), x.tensor), x.axes)


def train_random_graph(seed):
    random.seed(seed)
    baked_rows = pick([None, None, None, 3, 4])
    model = Model(baked_rows)
    while len(model.values) < OPS_IN_A_GRAPH:
        model.grow()
        if not model.values[-1].axes:
            model.values.insert(0, model.values.pop())
    tensors = [value.tensor for value in model.values]
    loss = tf.add_n([tf.reduce_mean(tf.sin(tensor)) for tensor in tensors])
    update, fetches = sgd(loss), [loss, pick(tensors), tensors[-1]]
    with start() as session:
        steps = []
        for rows, width in [(7, 2), (3, 3), (1, 2), (2, 1), (6, 4)]:
            rows = baked_rows or rows
            feeds = {
                model.x: random.normal(size=(rows, width, 3)),
                model.ids: random.randint(4, size=rows),
                model.flag: width % 2,
            }
            # Apart, since a fetch may race with an update of the same run.
            steps.append(session.run(fetches, feeds))
            session.run(update, feeds)
        return steps, session.run(tf.global_variables())


if __name__ == "__main__":
    for number in range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:25").split(":"))):
        CASES[f"seed {number}"] = functools.partial(train_random_graph, number)
    main()
