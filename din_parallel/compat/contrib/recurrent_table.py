"""The part of `table.py` that holds contrib's recurrent cells and decoders."""

from typing import Dict, List

from din_parallel.compat.contrib.sources import OWN, Source, some

_STACKED_RNN = some(f"{OWN}.rnn", "stack_bidirectional_dynamic_rnn")
_WRAPPED_RNN = some(f"{OWN}.rnn", "OutputProjectionWrapper")
_DECODER = some(f"{OWN}.legacy_seq2seq", "rnn_decoder sequence_loss sequence_loss_by_example")
_SEQUENCE_LOSS = some(f"{OWN}.seq2seq", "sequence_loss")

MODULES: Dict[str, List[Source]] = {
    "legacy_seq2seq": [_DECODER],
    "legacy_seq2seq.python.ops.seq2seq": [_DECODER],
    "rnn": [
        some(
            "tf.nn.rnn_cell",
            """BasicLSTMCell BasicRNNCell DeviceWrapper DropoutWrapper GRUCell LSTMCell
            LSTMStateTuple MultiRNNCell RNNCell ResidualWrapper""",
        ),
        some("tf.nn", "static_bidirectional_rnn static_rnn static_state_saving_rnn"),
        some(f"{OWN}.rnn", "LayerRNNCell"),
        _STACKED_RNN,
        _WRAPPED_RNN,
    ],
    "rnn.python.ops.core_rnn_cell": [
        some("tf.nn.rnn_cell", "RNNCell"),
        some(f"{OWN}.rnn", _linear="linear"),
        _WRAPPED_RNN,
    ],
    "rnn.python.ops.rnn": [_STACKED_RNN],
    "seq2seq": [_SEQUENCE_LOSS],
    "seq2seq.python.ops.loss": [_SEQUENCE_LOSS],
}
