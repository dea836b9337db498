"""The decoder and losses of `tf.contrib.legacy_seq2seq`. A sequence is a list, a tensor a step."""

from typing import Any, List, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from din_parallel.compat.contrib.seq2seq.loss import cross_entropy

# Keeps a row with no weight from dividing by zero.
_EPSILON = 1e-12


def rnn_decoder(
    decoder_inputs: Sequence[Any],
    initial_state: Any,
    cell: Any,
    loop_function: Any = None,
    scope: Any = None,
) -> Tuple[List[Any], Any]:
    """Unroll `cell`. With `loop_function`, each input but the first comes from the last output."""
    outputs: List[Any] = []
    state = initial_state
    with tf.variable_scope(scope or "rnn_decoder") as variables:
        for given in decoder_inputs:
            if outputs:
                variables.reuse_variables()
            if outputs and loop_function is not None:
                with tf.variable_scope("loop_function"):
                    given = loop_function(outputs[-1], len(outputs))
            output, state = cell(given, state)
            outputs.append(output)
    return outputs, state


def sequence_loss_by_example(
    logits: Sequence[Any],
    targets: Sequence[Any],
    weights: Sequence[Any],
    average_across_timesteps: bool = True,
    softmax_loss_function: Any = None,
    name: Optional[str] = None,
) -> Any:
    """Each row's weighted cross-entropy over the steps."""
    if not len(logits) == len(targets) == len(weights):
        raise ValueError("logits, targets and weights must have the same number of steps.")
    loss = softmax_loss_function or cross_entropy
    with tf.name_scope(name, "sequence_loss_by_example", [*logits, *targets, *weights]):
        total = tf.add_n(
            [loss(labels=t, logits=x) * w for x, t, w in zip(logits, targets, weights)]
        )
        return total / (tf.add_n(weights) + _EPSILON) if average_across_timesteps else total


def sequence_loss(
    logits: Sequence[Any],
    targets: Sequence[Any],
    weights: Sequence[Any],
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    softmax_loss_function: Any = None,
    name: Optional[str] = None,
) -> Any:
    """The mean or the sum of `sequence_loss_by_example`."""
    with tf.name_scope(name, "sequence_loss", [*logits, *targets, *weights]):
        by_row = sequence_loss_by_example(
            logits, targets, weights, average_across_timesteps, softmax_loss_function
        )
        total = tf.reduce_sum(by_row)
        # Not a mean of `by_row`, whose length a custom loss may change.
        rows = tf.cast(tf.shape(targets[0])[0], total.dtype)
        return total / rows if average_across_batch else total
