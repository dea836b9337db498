"""Reads the last value of each TensorBoard scalar in a job's directory."""

import contextlib
import os
from pathlib import Path
from typing import Dict, Iterator, Tuple

from din_parallel.errors import ToolkitError


def last_values(directory: Path) -> Dict[str, float]:
    """Name each value by its subdirectory and its tag, as in `eval/auc`."""
    latest: Dict[str, Tuple[float, float]] = {}
    for path in filter(Path.is_file, sorted(directory.rglob("*tfevents*"))):
        run = path.parent.relative_to(directory)
        for tag, written, value in _scalars(path):
            name = "/".join([*run.parts, tag])
            # By time, since a script that counts in Python starts each slice at step 0.
            if name not in latest or written >= latest[name][0]:
                latest[name] = written, value
    return {name: value for name, (_, value) in latest.items()}


def _scalars(path: Path) -> Iterator[Tuple[str, float, float]]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        import tensorflow.compat.v1 as tf
    except ImportError:
        raise ToolkitError("reading TensorBoard's files needs TensorFlow.") from None
    tf.logging.set_verbosity(tf.logging.ERROR)
    # TF1's `FileWriter` names a tag's plugin only with its first value.
    plugins: Dict[str, str] = {}
    # A job that is running, or was killed, leaves its last record unfinished.
    with contextlib.suppress(tf.errors.OpError):
        for event in tf.train.summary_iterator(str(path)):
            for value in event.summary.value:
                plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
                if value.HasField("simple_value"):
                    yield value.tag, event.wall_time, value.simple_value
                elif plugin == "scalars":
                    yield value.tag, event.wall_time, tf.make_ndarray(value.tensor).item()
