"""Name the weights of recurrent Keras layers as TensorFlow 1.15 did, so its checkpoints restore.

Later versions build a cell in a scope of its own: `lstm/lstm_cell/kernel` for `lstm/kernel`.
"""

import contextlib
from typing import Any, ContextManager

import wrapt


def keep_variable_names() -> None:
    for keras in ("keras", "tf_keras"):
        for module in ("base_rnn", "stacked_rnn_cells"):
            wrapt.register_post_import_hook(_drop_scope, f"{keras}.src.layers.rnn.{module}")


class _WithoutScopes(wrapt.ObjectProxy):
    def name_scope(self, name: str) -> ContextManager[None]:
        return contextlib.nullcontext()


def _drop_scope(module: Any) -> None:
    # The cell's scope is the only one that these modules open. Keras 3 has no `backend` there.
    if hasattr(module, "backend"):
        module.backend = _WithoutScopes(module.backend)
