"""The parts of `tf.contrib.rnn` that `tf.nn` lacks."""

from typing import Any, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

# Not exported, and in a different private module in each version of Keras.
LayerRNNCell = tf.nn.rnn_cell.GRUCell.__base__


def linear(
    args: Any,
    output_size: int,
    bias: bool,
    bias_initializer: Any = None,
    kernel_initializer: Any = None,
) -> Any:
    """Multiply one matrix, or several side by side, by the current scope's `kernel`."""
    inputs = tf.concat(tf.nest.flatten(args), 1)
    weights = _weights(inputs, output_size, bias, bias_initializer, kernel_initializer)
    return _project(inputs, *weights)


class OutputProjectionWrapper(tf.nn.rnn_cell.RNNCell):
    """A cell followed by a dense layer."""

    def __init__(
        self, cell: Any, output_size: int, activation: Any = None, reuse: Any = None
    ) -> None:
        super().__init__(_reuse=reuse)
        if output_size < 1:
            raise ValueError(f"output_size must be positive, not {output_size}.")
        self._cell = cell
        self._output_size = output_size
        self._activation = activation or (lambda outputs: outputs)
        self._kernel = self._bias = None

    @property
    def state_size(self) -> Any:
        return self._cell.state_size

    @property
    def output_size(self) -> int:
        return self._output_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self._cell.zero_state(batch_size, dtype)

    def call(self, inputs: Any, state: Any) -> Tuple[Any, Any]:
        hidden, state = self._cell(inputs, state)
        hidden = tf.concat(tf.nest.flatten(hidden), 1)
        if self._kernel is None:
            self._kernel, self._bias = _weights(hidden, self._output_size, bias=True)
        return self._activation(_project(hidden, self._kernel, self._bias)), state


def stack_bidirectional_dynamic_rnn(
    cells_fw: Sequence[Any],
    cells_bw: Sequence[Any],
    inputs: Any,
    initial_states_fw: Optional[Sequence[Any]] = None,
    initial_states_bw: Optional[Sequence[Any]] = None,
    dtype: Any = None,
    sequence_length: Any = None,
    parallel_iterations: Optional[int] = None,
    time_major: bool = False,
    scope: Any = None,
    swap_memory: bool = False,
) -> Tuple[Any, Any, Any]:
    """Bidirectional layers, each of which reads both directions of the one below."""
    unset = [None] * len(cells_fw)
    columns = [cells_fw, cells_bw, initial_states_fw or unset, initial_states_bw or unset]
    if not cells_fw or any(len(column) != len(cells_fw) for column in columns):
        raise ValueError("Each layer needs a cell, and any initial state, in both directions.")
    finals = []
    with tf.variable_scope(scope or "stack_bidirectional_rnn"):
        for depth, (forward, backward, *initial) in enumerate(zip(*columns)):
            with tf.variable_scope(f"cell_{depth}"):
                halves, final = tf.nn.bidirectional_dynamic_rnn(
                    forward,
                    backward,
                    inputs,
                    sequence_length,
                    *initial,
                    dtype=dtype,
                    parallel_iterations=parallel_iterations,
                    swap_memory=swap_memory,
                    time_major=time_major,
                )
                inputs = tf.concat(halves, 2)
            finals.append(final)
    final_fw, final_bw = zip(*finals)
    return inputs, final_fw, final_bw


def _weights(
    inputs: Any,
    width: int,
    bias: bool,
    bias_initializer: Any = None,
    kernel_initializer: Any = None,
) -> Tuple[Any, Any]:
    _, depth = inputs.shape.as_list()
    kernel = tf.get_variable("kernel", [depth, width], inputs.dtype, kernel_initializer)
    if not bias:
        return kernel, None
    with tf.variable_scope(tf.get_variable_scope()) as whole:
        whole.set_partitioner(None)
        initializer = tf.zeros_initializer() if bias_initializer is None else bias_initializer
        return kernel, tf.get_variable("bias", [width], inputs.dtype, initializer)


def _project(inputs: Any, kernel: Any, bias: Any) -> Any:
    product = tf.matmul(inputs, kernel)
    return product if bias is None else tf.nn.bias_add(product, bias)
