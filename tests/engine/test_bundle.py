"""Checkpoint files that are written and read in pieces, against TensorFlow's own ops."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from din_parallel.engine import bundle
from din_parallel.engine.bundle import Key, Pieces

pytestmark = pytest.mark.every_stack

TABLE = np.random.RandomState(0).normal(size=(20_000, 3)).astype(np.float32)
# Offsets of one, two and three bytes, and more entries than TensorFlow puts between restarts.
TENSORS = {
    Key("größe/table"): TABLE,
    Key("parts", "20000 3 0,70:-"): TABLE[:70],
    Key("parts", "20000 3 70,9000:0,3"): TABLE[70:9070],
    Key("parts", "20000 3 9070,10930:0,3"): TABLE[9070:],
    Key("one part", "5 3 0,5:0,3"): TABLE[:5].astype(np.float16),
    **{Key(f"small/{number}"): np.array([b"text"] * number, object) for number in range(40)},
}
LARGE = [0, 2, 3, 4]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(bundle, "CHUNK_BYTES", 10_000)


def save(prefix, keys, stand_ins):
    with tf.Graph().as_default(), tf.Session() as session:
        values = [stand_ins.get(position, x) for position, x in enumerate(TENSORS.values())]
        tensors = [tf.constant(value, tf.as_dtype(value.dtype)) for value in values]
        names, specs = zip(*keys)
        session.run(
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=tensors
            )
        )


def in_pieces(value):
    return Pieces(
        value.shape, tf.as_dtype(value.dtype), lambda rows: (value[r.start : r.stop] for r in rows)
    )


def read_table(prefix):
    return bundle.read(prefix, [Key("größe/table")], [tf.float32], [TABLE.shape])


def test_tensorflow_reads_what_it_would_have_written_itself(tmp_path):
    ours, theirs, values = str(tmp_path / "ours"), str(tmp_path / "theirs"), list(TENSORS.values())
    bundle.write(ours, list(TENSORS), {i: in_pieces(values[i]) for i in LARGE}, save)
    save(theirs, list(TENSORS), {})

    readers = [tf.train.load_checkpoint(prefix) for prefix in (ours, theirs)]
    assert readers[0].debug_string() == readers[1].debug_string()
    for name in readers[1].get_variable_to_shape_map():
        np.testing.assert_array_equal(*(reader.get_tensor(name) for reader in readers))
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("*.data-00000-of-00001")}
    assert len(set(sizes.values())) == 1 and len([*tmp_path.iterdir()]) == 4


def test_what_tensorflow_has_written_is_read_in_pieces(tmp_path):
    prefix, values = str(tmp_path / "model"), list(TENSORS.values())
    save(prefix, list(TENSORS), {})
    keys, values = [*TENSORS, Key("parts")], [*values, TABLE]
    shapes = [x.shape if x.dtype != object else None for x in values]

    found = bundle.read(prefix, keys, [tf.as_dtype(x.dtype) for x in values], shapes)

    assert [i for i, x in enumerate(found) if isinstance(x, Pieces)] == [0, 1, 2, 3, 4]
    for ours, right in zip(found, values):
        np.testing.assert_array_equal(ours.whole() if isinstance(ours, Pieces) else ours, right)


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:50] + b"?" + data[51:]]
)
def test_a_damaged_file_is_an_error_before_any_piece_is_given(tmp_path, suffix, damage):
    save(str(tmp_path / "model"), list(TENSORS), {})
    path = tmp_path / f"model{suffix}"
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises((tf.errors.DataLossError, tf.errors.OutOfRangeError)):
        read_table(str(tmp_path / "model"))


def test_a_write_that_fails_leaves_the_earlier_checkpoint_and_nothing_else(tmp_path):
    def fail(stretches):
        yield TABLE[:1]
        raise KeyboardInterrupt

    prefix = str(tmp_path / "model")
    save(prefix, list(TENSORS), {})

    with pytest.raises(KeyboardInterrupt):
        bundle.write(prefix, list(TENSORS), {0: Pieces(TABLE.shape, tf.float32, fail)}, save)

    np.testing.assert_array_equal(read_table(prefix)[0].whole(), TABLE)
    assert len([*tmp_path.iterdir()]) == 2
