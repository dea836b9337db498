"""The random draws of the helpers. Given both seeds, they are those of TensorFlow 1.15."""

from typing import Any, Optional

import tensorflow.compat.v1 as tf


def bernoulli_sample(
    probs: Any = None,
    logits: Any = None,
    dtype: Any = tf.int32,
    sample_shape: Any = (),
    seed: Optional[int] = None,
) -> Any:
    chance = tf.sigmoid(logits) if probs is None else tf.convert_to_tensor(probs)
    shape = _in_front(sample_shape, tf.shape(chance))
    return tf.cast(tf.random.uniform(shape, dtype=chance.dtype, seed=seed) < chance, dtype)


def categorical_sample(
    logits: Any, dtype: Any = tf.int32, sample_shape: Any = (), seed: Optional[int] = None
) -> Any:
    logits = tf.convert_to_tensor(logits)
    shape = tf.shape(logits)
    count = tf.reduce_prod(tf.convert_to_tensor(sample_shape, tf.int32))
    drawn = tf.random.categorical(tf.reshape(logits, [-1, shape[-1]]), count, seed=seed)
    return tf.cast(tf.reshape(tf.transpose(drawn), _in_front(sample_shape, shape[:-1])), dtype)


def _in_front(sample_shape: Any, shape: Any) -> Any:
    front = tf.convert_to_tensor(sample_shape, tf.int32)
    return tf.concat([[front] if front.shape.ndims == 0 else front, shape], 0)
