"""Runs `din-parallel` once for each line of standard input, and imports TensorFlow only once."""

import json
import os
import sys
import tempfile

from din_parallel.commands.main import main
from din_parallel.compat import tf1_names

tf1_names.install()
import tensorflow as tf  # noqa: E402

tf.keras.layers, getattr(tf, "estimator", None)

for line in sys.stdin:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = os.fork()
        if child == 0:
            os.dup2(output.fileno(), 1)
            os.dup2(errors.fileno(), 2)
            status = main(json.loads(line))
            sys.stdout.flush()
            os._exit(status)
        status = os.waitpid(child, 0)[1] >> 8
        output.seek(0), errors.seek(0)
        print(json.dumps([status, output.read(), errors.read()]), flush=True)
