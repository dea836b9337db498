"""legacy/din's network as a Keras model, with variables under their TensorFlow 1 names."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from records import Rows

WIDTH = 128
_MASKED_SCORE = -(2.0**32)
_EPSILON = 1e-3


class Din(tf.keras.Model):
    """Gives one logit a row."""

    def __init__(self, user_count: int, item_count: int) -> None:
        super().__init__()
        self.named: dict[str, tf.Variable] = {}
        constant = tf.keras.initializers.Constant
        # Nothing reads these two, but with them legacy/din can restore this model's checkpoints.
        self._add("user_emb_w", [user_count, WIDTH], "glorot_uniform", trainable=False)
        self._add_norm("hist_bn", WIDTH, gain=1.0, trainable=False)

        # The workers cannot broadcast a variable of 2 GiB, so such tables are cut by columns.
        parts = 1 if item_count * WIDTH // 2 * 4 < 2**31 else 2
        self._tables = [f"{t}_emb_w{'_rest' * n}" for t in ("item", "cate") for n in range(parts)]
        for name in self._tables:
            shape = [item_count, WIDTH // len(self._tables)]
            self._add(name, shape, tf.random_normal_initializer(stddev=0.5))
        self._add("item_b", [item_count], "zeros")
        self._add_dense("gru1/gru_cell/gates", 2 * WIDTH, 2 * WIDTH, bias="ones")
        self._add_dense("gru1/gru_cell/candidate", 2 * WIDTH, WIDTH)
        self._add_dense("f1_att", 4 * WIDTH, 80)
        self._add_dense("f2_att", 80, 40)
        self._add_dense("f3_att", 40, 1)
        self._add_norm("batch_normalization", WIDTH, gain=4.0)
        self._add_dense("hist_fcn", WIDTH, WIDTH)
        self._add_norm("b1", 2 * WIDTH, gain=1.0)
        self._add_dense("f1", 2 * WIDTH, 80)
        self._add_dense("f2", 80, 40)
        self._add_dense("f3", 40, 1)
        for name, units in (("dice_1", 80), ("dice_2", 40)):
            self._add(f"alpha{name}", [units], "zeros")
            self._add(f"beta{name}", [units], constant(3.0))
            self._add_statistics(name, units)

    def call(self, rows: Rows) -> tf.Tensor:
        candidate = self._embed(rows.candidates)
        # Time-major from the ids on, which spares transposing the states and their gradients.
        states = self._gru(self._embed(tf.transpose(rows.histories)))
        pooled = self._attend(candidate, states, rows.lengths)
        interest = self._dense("hist_fcn", self._norm("batch_normalization", pooled))
        hidden = self._norm("b1", tf.concat([interest, candidate], -1))
        hidden = self._dice("dice_1", self._dense("f1", hidden))
        hidden = self._dice("dice_2", self._dense("f2", hidden))
        bias = self._look_up("item_b", rows.candidates)
        return tf.squeeze(self._dense("f3", hidden), 1) + bias

    def _embed(self, keywords: tf.Tensor) -> tf.Tensor:
        return tf.concat([self._look_up(name, keywords) for name in self._tables], -1)

    def _look_up(self, name: str, ids: tf.Tensor) -> tf.Tensor:
        """`tf.gather` would copy all of a mirrored table, so it is given this replica's own."""
        table = self.named[name]
        is_mirrored = isinstance(table, tf.distribute.DistributedValues)
        return tf.gather(table._get_on_device_or_primary() if is_mirrored else table, ids)

    def _gru(self, inputs: tf.Tensor) -> tf.Tensor:
        """The states at every step. Those of the padding need no mask: attention ignores them.

        Keras's GRU gives these numbers only with `reset_after=False`, which rules out cuDNN and
        slices the kernel in every step. On a CPU that takes a tenth longer than this loop.
        """
        gates, gates_bias, update, update_bias = (
            tf.convert_to_tensor(self.named[f"gru1/gru_cell/{layer}/{part}"])
            for layer in ("gates", "candidate")
            for part in ("kernel", "bias")
        )

        def step(state: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
            both = tf.nn.bias_add(tf.concat([item, state], 1) @ gates, gates_bias)
            reset, keep = tf.split(tf.sigmoid(both), 2, 1)
            new = tf.tanh(tf.nn.bias_add(tf.concat([item, reset * state], 1) @ update, update_bias))
            return new + keep * (state - new)

        return tf.scan(step, inputs, tf.zeros([tf.shape(inputs)[1], WIDTH]))

    def _attend(self, query: tf.Tensor, keys: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        steps = tf.shape(keys)[0]
        queries = tf.broadcast_to(query, tf.shape(keys))
        hidden = tf.concat([queries, keys, query - keys, query * keys], -1)
        hidden = tf.sigmoid(self._dense("f1_att", tf.reshape(hidden, [-1, 4 * WIDTH])))
        hidden = tf.sigmoid(self._dense("f2_att", hidden))
        relevance = tf.transpose(tf.reshape(self._dense("f3_att", hidden), [steps, -1]))
        real = tf.sequence_mask(lengths, steps)
        weights = tf.nn.softmax(tf.where(real, relevance, _MASKED_SCORE) / WIDTH**0.5)
        # An empty history has equal weights, where TensorFlow 1 has states of zero.
        weights *= tf.cast(real, tf.float32)
        return tf.reduce_sum(tf.transpose(weights)[:, :, None] * keys, 0)

    def _dice(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        gate = tf.sigmoid(self.named[f"beta{name}"] * self._norm(name, inputs))
        return inputs * (gate + self.named[f"alpha{name}"] * (1.0 - gate))

    def _dense(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(inputs, self.named[f"{name}/kernel"])
        return tf.nn.bias_add(product, self.named[f"{name}/bias"])

    def _norm(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        """The statistics are frozen. Keras's layer would have the workers average them to save."""
        parts = ("moving_mean", "moving_variance", "beta", "gamma")
        values = [self.named.get(f"{name}/{part}") for part in parts]
        return tf.nn.batch_normalization(inputs, *values, _EPSILON)

    def _add(self, name: str, shape: list[int], initializer: Any, trainable: bool = True) -> None:
        self.named[name] = self.add_weight(
            name=name, shape=shape, initializer=initializer, trainable=trainable
        )

    def _add_dense(self, name: str, inputs: int, units: int, bias: str = "zeros") -> None:
        self._add(f"{name}/kernel", [inputs, units], "glorot_uniform")
        self._add(f"{name}/bias", [units], bias)

    def _add_norm(self, name: str, units: int, gain: float, trainable: bool = True) -> None:
        self._add(f"{name}/gamma", [units], tf.keras.initializers.Constant(gain), trainable)
        self._add(f"{name}/beta", [units], "zeros", trainable)
        self._add_statistics(name, units)

    def _add_statistics(self, name: str, units: int) -> None:
        self._add(f"{name}/moving_mean", [units], "zeros", trainable=False)
        self._add(f"{name}/moving_variance", [units], "ones", trainable=False)
