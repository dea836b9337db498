"""A TF1 script with a training graph of any size, which prints what its first step cost.

python deep_models.py stack|rnn OPS
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

WIDTH, ROWS = 8, 16


def layer(name: str, x: tf.Tensor, outputs: int = WIDTH) -> tf.Tensor:
    with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
        kernel = tf.get_variable("kernel", [x.shape[1], outputs])
        bias = tf.get_variable("bias", [outputs], initializer=tf.zeros_initializer())
    return tf.nn.xw_plus_b(x, kernel, bias)


def build(model: str, depth: int) -> list[tf.Tensor]:
    """A stack has new variables in each layer. An unrolled RNN uses the same ones throughout."""
    tf.set_random_seed(1)
    rows = np.random.RandomState(1).randn(8 * ROWS, WIDTH + 1).astype(np.float32)
    dataset = tf.data.Dataset.from_tensor_slices((rows[:, 1:], rows[:, :1])).repeat().batch(ROWS)
    x, target = tf.data.make_one_shot_iterator(dataset).get_next()
    state = x
    for index in range(depth):
        if model == "stack":
            change = layer(f"layer{index}", state)
        else:
            change = layer("cell", tf.concat([x, state], 1))
        # Small changes keep a net of any depth well conditioned.
        state += tf.nn.dropout(tf.tanh(change), rate=0.1) / depth
    loss = tf.reduce_mean(tf.square(layer("output", state, 1) - target))
    variables = tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 5.0)
    return [loss, tf.train.AdamOptimizer().apply_gradients(zip(gradients, variables))]


def count_ops(fetches: list[tf.Tensor]) -> int:
    """Those that the step runs, so without the initialisers."""
    seen = set()
    pending = [getattr(fetch, "op", fetch) for fetch in fetches]
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return len(seen)


def depth_for(model: str, ops: int) -> int:
    counts = []
    for depth in (2, 3):
        with tf.Graph().as_default():
            counts.append(count_ops(build(model, depth)))
    return max(2, 2 + round((ops - counts[0]) / (counts[1] - counts[0])))


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def main(model: str, ops: str) -> None:
    fetches = build(model, depth_for(model, int(ops)))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        # Resets the peak, which building the graph may have set.
        Path("/proc/self/clear_refs").write_text("5")
        held, started, used = memory("VmRSS"), time.monotonic(), time.process_time()
        session.run(fetches)
        cost = {
            "first_step_seconds": time.monotonic() - started,
            "first_step_cpu_seconds": time.process_time() - used,
            "added_memory_bytes": memory("VmHWM") - held,
        }
    print(json.dumps({"ops": count_ops(fetches), **cost}))


if __name__ == "__main__":
    main(*sys.argv[1:])
