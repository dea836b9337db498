"""Fixed inputs for the recurrent models."""

import numpy as np
import tensorflow as tf

LENGTHS = np.array([5, 3, 1, 4], np.int32)
WITH_EMPTY_ROW = np.array([4, 3, 0, 1], np.int32)


def numbers(*shape):
    return tf.constant(np.random.RandomState(sum(shape)).randn(*shape), tf.float32)


def ids(limit, *shape):
    return tf.constant(np.random.RandomState(sum(shape)).randint(limit, size=shape), tf.int32)


def unsized(value, axes=1):
    """With sizes that only a run can tell, as a fed batch has."""
    value = tf.convert_to_tensor(value)
    return tf.placeholder_with_default(value, [None] * axes + value.shape.as_list()[axes:])


def apart(*builders):
    """Call each in a variable scope of its own."""
    results = []
    for number, build in enumerate(builders):
        with tf.variable_scope(f"part_{number}"):
            results.append(build())
    return results
