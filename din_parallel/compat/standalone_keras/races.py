"""Settles the two races in the training step of Keras 2.2.4.

TensorFlow 1.15 takes either order of each, and 2 would mostly take the other one than is set here.
"""

import functools
from typing import Any, Callable

OPTIMIZERS = ("Adadelta", "Adagrad", "Adam", "Adamax", "Nadam", "RMSprop", "SGD")


def settle(keras: Any) -> None:
    keras.backend.gradients = keras.backend.tensorflow_backend.gradients = _gated_gradients
    for name in OPTIMIZERS:
        optimizer = getattr(keras.optimizers, name)
        optimizer.get_updates = _counting_first(optimizer.get_updates)


def _gated_gradients(loss: Any, variables: Any) -> Any:
    """A weight is read for the layer below before its own update, which gives the true gradient."""
    import tensorflow.compat.v1 as tf

    return tf.gradients(loss, variables, colocate_gradients_with_ops=True, gate_gradients=True)


def _counting_first(get_updates: Callable[..., Any]) -> Callable[..., Any]:
    """A step is counted before Adam's correction or a decay reads the count.

    That is 1.15's usual order in a run's first hundred steps, after which it hardly matters.
    """

    @functools.wraps(get_updates)
    def get_ordered_updates(optimizer: Any, *given: Any, **named: Any) -> Any:
        count = optimizer.iterations.value()
        earlier = set(count.consumers())
        updates = get_updates(optimizer, *given, **named)
        for reader in set(count.consumers()) - earlier:
            reader._add_control_input(updates[0].op)
        return updates

    return get_ordered_updates
