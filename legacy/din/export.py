"""The SavedModel that serves a trained network."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tensorflow as tf
from model import DeepInterestNetwork


def export_saved_model(session: tf.Session, model: DeepInterestNetwork, directory: Path) -> None:
    """Write the `serving_default` signature, replacing only an earlier export's own files."""
    inputs = {
        "u": model.users,
        "i": model.candidates,
        # Clients of the lookalike model send a second candidate, which `pred` does not depend on.
        "j": tf.placeholder(tf.int32, [None], name="second_candidates"),
        "hist_i": model.histories,
        "sl": model.lengths,
    }
    directory.mkdir(exist_ok=True)
    # TensorFlow only exports into a new directory.
    with tempfile.TemporaryDirectory(dir=str(directory)) as scratch:
        staged = Path(scratch) / "export"
        tf.saved_model.simple_save(session, str(staged), inputs, {"pred": model.scores})
        for source in [path for path in staged.rglob("*") if path.is_file()]:
            target = directory / source.relative_to(staged)
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
