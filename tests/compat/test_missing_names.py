"""One report names everything that a script's source needs and the stack lacks."""

import re
import sys

import launching
import pytest
from launching import write

pytestmark = pytest.mark.every_stack

# No stack has a name that begins with `gone`. Each such name below must be reported on its line,
# among those that may be needed or, if its line ends in a question mark, those that may not.
FILES = {
    "train.py": """
        import importlib, json, sys
        import numpy as np, tensorflow as tf
        import tensorflow.contrib.layers as layers
        import gone_package.part
        import models.net, broken, cycle
        from common import *
        from tensorflow.contrib.rnn import GRUCell, gone_cell
        from tensorflow.python.ops import math_ops, gone_ops
        raise SystemExit("the scan ran the script")
        tf.gone_public(tf.placeholder, math_ops.cast, GRUCell.zero_state, json.anything)
        layers.gone_layer.deeper()
        slim.gone_through_star()
        models.net.cells.gone_through_module
        np.gone_alias
        tf.train.Saver.gone_method
        getattr(tf.nn, "gone_by_text")
        importlib.import_module("tensorflow.gone_module")
        first, second = tf.nn, tf.image
        second.gone_from_pair
        gone_cell.state, gone_ops.anything, gone_package.part.anything
        tf.flags.FLAGS.defined_later
        tf.set_by_script = 1
        tf.set_by_script, getattr(tf, "with_default", None)

        def train(layers, rate=tf.gone_default):
            from late import helper
            shadow = [tf.anything for tf in layers.anything]
            return lambda: defined_below.gone_late

        class Model:
            tf = None
            def build(self):
                tf.gone_in_method

        defined_below = tf.losses
        first = Model()
        first.anything
    """,
    "common.py": """
        import tensorflow as tf
        slim = tf.contrib.slim
        tf.gone_public
        try:
            from tensorflow.contrib import gone_tried as fast  # ?
        except ImportError:
            from tensorflow import nn as fast
        fast.relu
        fast.gone_in_both
        if hasattr(tf, "other"):
            tf.gone_probed  # ?
        pick = tf.gone_in_version if tf.__version__ < "1" else tf.add  # ?
        try:
            tf.gone_uncaught
        except KeyError:
            pass
    """,
    "models/__init__.py": "import tensorflow; tensorflow.gone_in_package",
    "models/net.py": """
        from . import blocks
        from .parts.heads import head
        from tensorflow.contrib import rnn as cells
    """,
    "models/blocks.py": "from tensorflow.nn import gone_relative",
    "models/parts/heads.py": "from ..blocks import *\nfrom tensorflow import gone_deep as head",
    "late.py": "from tensorflow.contrib.layers import *\nhelper = conv2d, len, gone_in_star",
    "cycle.py": "import train, cycle",
    "broken.py": "print 'Python 2'",
    "unused.py": "import tensorflow as tf; tf.never_imported",
    "tool/__init__.py": "from tensorflow import before_main",
    "tool/__main__.py": "from .sub import run",
    "tool/sub.py": "from tensorflow import run",
    "fine.py": """
        import os.path, tensorflow as tf
        from tensorflow.examples.tutorials.mnist import input_data
        input_data.read_data_sets, tf.contrib.learn.ModeKeys.TRAIN, tf.contrib.opt.AdamWOptimizer
        from tensorflow.python import keras
        keras.layers.BatchNormalization, keras.preprocessing.sequence.pad_sequences
    """,
    "contrib.py": "import tensorflow as tf; tf.contrib.kfac, tf.contrib.tensor_forest.client",
}
DRIVER = """
import json, sys
from din_parallel.compat import missing_names
print(json.dumps({file: missing_names.report([file], sys.path) for file in sys.argv[1:]}))
"""
ENTRIES = ["train.py", "tool/__main__.py", "fine.py", "contrib.py", "absent.py"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    for name, source in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write(root / name, source)
    return root


@pytest.fixture(scope="module")
def reports(project):
    return launching.execute([sys.executable, "-c", DRIVER, *ENTRIES], cwd=project).json()


def listed(text):
    return re.findall(r"^  [\w.]*?(\w+), at ([\w./]+):(\d+)", text, re.MULTILINE)


def test_each_missing_name_is_listed_once_where_it_is_first_used(project, reports):
    expected = {}
    for file in sorted(FILES, key=lambda name: name != "common.py"):
        for number, line in enumerate((project / file).read_text().splitlines(), 1):
            for name in re.findall(r"gone_\w+", line):
                expected.setdefault(name, (line.endswith("?"), (name, file, str(number))))

    needed, guarded = reports["train.py"].split("These are missing too")

    assert sorted(listed(needed)) == sorted(row for maybe, row in expected.values() if not maybe)
    assert sorted(listed(guarded)) == sorted(row for maybe, row in expected.values() if maybe)
    assert re.search(r"tf.gone_public, at common.py:\d+ and 1 more", needed)


def test_each_name_has_its_way_forward(reports):
    advice = dict(re.findall(r"^  (\S+), at .*\n    (.*)", reports["train.py"], re.MULTILINE))

    assert "-m pip" in advice["gone_package"]
    assert "use the release" in advice["numpy.gone_alias"]
    assert "1.15 does not have it" in advice["tf.gone_public"]
    if not launching.ON_TF1:
        assert "tf1.15 stack" in advice["tf.python.ops.gone_ops"]
        assert re.search("tensor_forest.client has no .* tf1.15 stack", reports["contrib.py"])
        assert "tf.contrib.kfac is on no supported stack" in reports["contrib.py"]


def test_a_file_that_does_not_parse_is_named(reports):
    assert re.search(r"cannot parse them.\n  broken.py:1: ", reports["train.py"])


def test_a_package_is_read_with_its_main_module(reports):
    assert [row[0] for row in listed(reports["tool/__main__.py"])] == ["before_main", "run"]


def test_there_is_no_report_when_nothing_is_missing(reports):
    assert reports["fine.py"] is None
    assert reports["absent.py"] is None


def test_a_library_that_pip_has_put_beside_the_script_is_not_read(tmp_path):
    from din_parallel.compat import missing_names

    write(tmp_path / "library/__init__.py", "import gone_in_library")
    write(tmp_path / "library-1.dist-info/RECORD", "library/__init__.py,,")
    script = write(tmp_path / "train.py", "import library, gone_in_script")
    text = missing_names.report([str(script)], [str(tmp_path), *sys.path])
    assert "gone_in_script" in text and "gone_in_library" not in text
