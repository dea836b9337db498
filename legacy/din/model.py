"""The Deep Interest Network (Zhou et al., arXiv 1706.06978), with a GRU under its attention.

Variable names and shapes are those of Apache BlueMarlin's lookalike checkpoints.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from records import Rows

WIDTH = 128
MAX_GRADIENT_NORM = 5.0
MASKED_SCORE = -(2.0**32)

# Initial values that let a few hundred SGD steps learn how a history and a candidate interact.
EMBEDDING_STDDEV = 0.5
POOLED_GAIN = 4.0  # Averaging shrinks the GRU's states, and frozen statistics cannot undo that.
DICE_SHARPNESS = 3.0  # At 0 Dice is linear, and a linear network sees no interaction.


class DeepInterestNetwork:
    """Scores a candidate keyword against a user's history. Builds in the default graph.

    Inputs that are not fed come from the tensors in `wired`, if that is given.
    """

    def __init__(self, user_count: int, item_count: int, wired: Rows | None = None) -> None:
        def column(name: str, dtype: tf.DType, shape: list[None]) -> tf.Tensor:
            if wired is None:
                return tf.placeholder(dtype, shape, name=name)
            return tf.placeholder_with_default(tf.cast(getattr(wired, name), dtype), shape, name)

        self.users = column("users", tf.int32, [None])
        self.candidates = column("candidates", tf.int32, [None])
        self.histories = column("histories", tf.int32, [None, None])
        self.lengths = column("lengths", tf.int32, [None])
        self.labels = column("labels", tf.float32, [None])
        self.learning_rate = tf.placeholder(tf.float64, [], name="learning_rate")

        # Nothing reads this table, but the checkpoint format has it.
        tf.get_variable("user_emb_w", [user_count, WIDTH])
        embed = _KeywordEmbedding(item_count)
        item_bias = tf.get_variable("item_b", [item_count], initializer=tf.zeros_initializer())

        candidate = embed(self.candidates)
        interest = _summarise_history(candidate, embed(self.histories), self.lengths)
        logits = _match(interest, candidate) + tf.gather(item_bias, self.candidates)
        self.scores = tf.reshape(tf.sigmoid(logits), [-1, 1], name="scores")
        self.loss = tf.reduce_mean(
            tf.nn.sigmoid_cross_entropy_with_logits(labels=self.labels, logits=logits)
        )

        self.global_step = tf.Variable(0, trainable=False, name="global_step")
        finished_epochs = tf.Variable(0, trainable=False, name="global_epoch_step")
        self.finish_epoch = tf.assign_add(finished_epochs, 1)

        variables = tf.trainable_variables()
        gradients, _ = tf.clip_by_global_norm(tf.gradients(self.loss, variables), MAX_GRADIENT_NORM)
        optimizer = tf.train.GradientDescentOptimizer(self.learning_rate)
        self.train_op = optimizer.apply_gradients(zip(gradients, variables), self.global_step)
        self._rows = tf.size(self.labels)

    def train(self, session: tf.Session, batch: Rows, learning_rate: float) -> float:
        """Take one SGD step, and return the batch's loss before it."""
        feeds = {
            **self._feeds(batch),
            self.labels: batch.labels.tolist(),
            self.learning_rate: learning_rate,
        }
        loss, _ = session.run([self.loss, self.train_op], feed_dict=feeds)
        return float(loss)

    def train_wired(self, session: tf.Session, learning_rate: float) -> tuple[float, int]:
        """Take one SGD step on the next wired batch. Returns its loss and its number of rows."""
        fetches = [self.loss, self._rows, self.train_op]
        loss, rows, _ = session.run(fetches, feed_dict={self.learning_rate: learning_rate})
        return float(loss), int(rows)

    def predict(self, session: tf.Session, batch: Rows) -> np.ndarray:
        """Return each row's probability of being positive."""
        return session.run(self.scores, feed_dict=self._feeds(batch))[:, 0]

    def _feeds(self, batch: Rows) -> dict[tf.Tensor, object]:
        return {
            self.users: batch.users.tolist(),
            self.candidates: batch.candidates.tolist(),
            self.histories: batch.histories.tolist(),
            self.lengths: batch.lengths.tolist(),
        }


class _KeywordEmbedding:
    """A keyword's own vector joined to its category's. Each keyword is its own category."""

    def __init__(self, item_count: int) -> None:
        shape = [item_count, WIDTH // 2]
        initializer = tf.random_normal_initializer(stddev=EMBEDDING_STDDEV)
        self._items = tf.get_variable("item_emb_w", shape, initializer=initializer)
        self._categories = tf.get_variable("cate_emb_w", shape, initializer=initializer)
        self._category_of = tf.constant(np.arange(item_count), tf.int64, name="category_of")

    def __call__(self, keywords: tf.Tensor) -> tf.Tensor:
        items = tf.nn.embedding_lookup(self._items, keywords)
        categories = tf.nn.embedding_lookup(
            self._categories, tf.gather(self._category_of, keywords)
        )
        return tf.concat([items, categories], axis=-1)


def _summarise_history(candidate: tf.Tensor, history: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Reduce a [rows, steps, WIDTH] history to what bears on the candidate: [rows, WIDTH]."""
    states, _ = tf.nn.dynamic_rnn(
        tf.nn.rnn_cell.GRUCell(WIDTH), history, lengths, dtype=tf.float32, scope="gru1"
    )
    pooled = _attend(candidate, states, lengths)
    # Nothing reads this layer either; it is built for its four checkpoint variables.
    _frozen_batch_norm(pooled, "hist_bn")
    normalised = _frozen_batch_norm(pooled, "batch_normalization", gain=POOLED_GAIN)
    return tf.layers.dense(normalised, WIDTH, name="hist_fcn")


def _attend(query: tf.Tensor, keys: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Average each row's first `lengths` keys, weighted by their relevance to its query."""
    steps = tf.shape(keys)[1]
    queries = tf.tile(tf.expand_dims(query, 1), [1, steps, 1])
    hidden = tf.concat([queries, keys, queries - keys, queries * keys], axis=-1)
    hidden = tf.layers.dense(hidden, 80, tf.sigmoid, name="f1_att")
    hidden = tf.layers.dense(hidden, 40, tf.sigmoid, name="f2_att")
    relevance = tf.squeeze(tf.layers.dense(hidden, 1, name="f3_att"), 2)
    relevance = tf.where(
        tf.sequence_mask(lengths, steps), relevance, MASKED_SCORE * tf.ones_like(relevance)
    )
    weights = tf.nn.softmax(relevance / WIDTH**0.5)
    return tf.squeeze(tf.matmul(tf.expand_dims(weights, 1), keys), 1)


def _match(interest: tf.Tensor, candidate: tf.Tensor) -> tf.Tensor:
    """Return one logit a row."""
    hidden = _frozen_batch_norm(tf.concat([interest, candidate], axis=-1), "b1")
    hidden = _dice(tf.layers.dense(hidden, 80, name="f1"), "dice_1")
    hidden = _dice(tf.layers.dense(hidden, 40, name="f2"), "dice_2")
    return tf.reshape(tf.layers.dense(hidden, 1, name="f3"), [-1])


def _dice(inputs: tf.Tensor, name: str) -> tf.Tensor:
    """The paper's activation: a PReLU whose switch is a learned, smooth gate."""
    shape = inputs.shape[-1:]
    leak = tf.get_variable(f"alpha{name}", shape, initializer=tf.zeros_initializer())
    sharpness = tf.get_variable(
        f"beta{name}", shape, initializer=tf.constant_initializer(DICE_SHARPNESS)
    )
    gate = tf.sigmoid(sharpness * _frozen_batch_norm(inputs, name, affine=False))
    return inputs * (gate + leak * (1.0 - gate))


def _frozen_batch_norm(
    inputs: tf.Tensor, name: str, affine: bool = True, gain: float = 1.0
) -> tf.Tensor:
    """Normalise by the stored statistics, which training never updates."""
    return tf.layers.batch_normalization(
        inputs,
        center=affine,
        scale=affine,
        gamma_initializer=tf.constant_initializer(gain),
        training=False,
        name=name,
    )
