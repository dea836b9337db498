"""The part of `table.py` that holds contrib's recurrent cells and decoders."""

from typing import Dict, List

from din_parallel.compat.contrib.sources import OWN, Source, some

_STACKED_RNN = some(f"{OWN}.rnn", "stack_bidirectional_dynamic_rnn")
_WRAPPED_RNN = some(f"{OWN}.rnn", "OutputProjectionWrapper")
_DECODER = some(f"{OWN}.legacy_seq2seq", "rnn_decoder sequence_loss sequence_loss_by_example")
_SEQUENCES = f"{OWN}.sequences"
_TRANSPOSE = some(_SEQUENCES, _transpose_batch_time="transpose_batch_time")
_ZEROS = some(_SEQUENCES, _zero_state_tensors="zero_state_tensors")

# The public names of seq2seq, by the module of contrib that defined them.
_SEQ2SEQ = {
    "attention_wrapper": [
        some(
            f"{OWN}.seq2seq.attention",
            "AttentionMechanism BahdanauAttention LuongAttention hardmax",
        ),
        some(f"{OWN}.seq2seq.attention_wrapper", "AttentionWrapper AttentionWrapperState"),
        some(
            f"{OWN}.seq2seq.monotonic",
            "BahdanauMonotonicAttention LuongMonotonicAttention monotonic_attention safe_cumprod",
        ),
    ],
    "basic_decoder": [some(f"{OWN}.seq2seq.decoding", "BasicDecoder BasicDecoderOutput")],
    "beam_search_decoder": [
        some(
            f"{OWN}.seq2seq.beam_search",
            """BeamSearchDecoder BeamSearchDecoderOutput BeamSearchDecoderState
            FinalBeamSearchDecoderOutput""",
        ),
        some(f"{OWN}.seq2seq.beams", "tile_batch"),
    ],
    "beam_search_ops": [some(f"{OWN}.seq2seq.beams", "gather_tree")],
    "decoder": [some(f"{OWN}.seq2seq.decoding", "Decoder dynamic_decode")],
    "helper": [
        some(
            f"{OWN}.seq2seq.helpers",
            "Helper ScheduledEmbeddingTrainingHelper ScheduledOutputTrainingHelper TrainingHelper",
        ),
        some(
            f"{OWN}.seq2seq.inference_helpers",
            "CustomHelper GreedyEmbeddingHelper InferenceHelper SampleEmbeddingHelper",
        ),
    ],
    "loss": [some(f"{OWN}.seq2seq.loss", "sequence_loss")],
}
# What else scripts take from those modules, for mechanisms, helpers and decoders of their own.
_SEQ2SEQ_PARTS = {
    "attention_wrapper": [
        some(
            f"{OWN}.seq2seq.attention",
            _BaseAttentionMechanism="BaseAttentionMechanism",
            _bahdanau_score="bahdanau_score",
            _luong_score="luong_score",
            _maybe_mask_score="mask_score",
            _prepare_memory="prepare_memory",
        ),
        some(f"{OWN}.seq2seq.attention_wrapper", _compute_attention="compute_attention"),
        some(
            f"{OWN}.seq2seq.monotonic",
            _BaseMonotonicAttentionMechanism="BaseMonotonicAttentionMechanism",
            _monotonic_probability_fn="monotonic_probability_fn",
        ),
        _ZEROS,
    ],
    "beam_search_decoder": [
        some(f"{OWN}.seq2seq.beam_search", _beam_search_step="beam_search_step"),
        some(f"{OWN}.seq2seq.beams", "gather_tree_from_array"),
    ],
    "decoder": [_TRANSPOSE, _ZEROS],
    "helper": [
        some(f"{OWN}.seq2seq.helpers", _unstack_ta="unstack"),
        some(f"{OWN}.seq2seq.sampling", "bernoulli_sample categorical_sample"),
        _TRANSPOSE,
    ],
}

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
    "seq2seq": [source for sources in _SEQ2SEQ.values() for source in sources],
    **{
        f"seq2seq.python.ops.{module}": [*sources, *_SEQ2SEQ_PARTS.get(module, [])]
        for module, sources in _SEQ2SEQ.items()
    },
}
