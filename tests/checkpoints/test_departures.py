"""A checkpoint of other flags, data or code is refused, and all is left as it was."""

import json
import shutil

import pytest
from launching import snapshot, write

SOURCE = """
import argparse, json, os, shutil
import numpy as np
import tensorflow as tf

parser = argparse.ArgumentParser()
for name, default in dict(layers=2, rate=0.05, decay=1.0, sign=1.0, steps=10, log_steps=5).items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
flags = parser.parse_args()
shutil.rmtree("out", ignore_errors=True)
tf.set_random_seed(0)
rows = tf.data.TextLineDataset("rows.txt").map(tf.strings.to_number).repeat(flags.steps).batch(2)
hidden = tf.data.make_one_shot_iterator(rows).get_next()[:, None]
target, decay = tf.placeholder("float32", [2, 1], "target"), tf.placeholder("float32", [], "decay")
for number in range(flags.layers):
    hidden = tf.layers.dense(hidden, 1, tf.tanh, name=f"hidden{number}")
loss = tf.reduce_mean(tf.square(hidden - target))
rate = tf.Variable(flags.rate, trainable=False, name="rate")
train = tf.train.GradientDescentOptimizer(rate * decay).minimize(loss)
norm = tf.global_norm(tf.trainable_variables())
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for step in range(flags.steps):
        session.run(train, {target: np.full([2, 1], flags.sign * step), decay: flags.decay})
        if step % flags.log_steps == 1:
            session.run(norm)
    tf.train.Saver().save(session, "out/model")
    print(json.dumps(float(session.run(norm))))
"""
RUN = ["run", "--checkpoint-dir", "saved"]


@pytest.fixture(scope="module")
def finished(forked, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    write(directory / "train.py", SOURCE)
    write(directory / "rows.txt", "1\n2\n3\n4\n5\n6\n")
    forked(*RUN, "train.py", cwd=directory).succeeded()
    return directory


@pytest.fixture
def here(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.mark.parametrize(
    "flags, edit, difference",
    [
        ("--sign -1", None, "after 1 training steps, it feeds target:0 other values"),
        ("--decay 0.5", None, "it feeds decay:0 0.5, where the earlier run fed 1"),
        ("--rate 0.001 --steps 15", None, "'rate/initial_value' (train.py:17: rate = "),
        ("--layers 1", None, "before the first step"),
        ("--steps 4", None, "after 4 training steps"),
        ("--log_steps 3", None, "after 5 training steps, it runs global_norm/global_norm:0"),
        (
            "",
            ("rows.txt", "5\n", "7\n"),
            "after 2 training steps, the input that 'IteratorGetNext'",
        ),
        ("", ("train.py", "tf.square(", "tf.abs("), "(train.py:16: loss = tf.reduce_mean(tf.abs("),
    ],
)
def test_first_difference_is_named_and_nothing_changes(forked, here, flags, edit, difference):
    if edit:
        name, old, new = edit
        (here / name).write_text((here / name).read_text().replace(old, new))
    before = snapshot(here)

    outcome = forked(*RUN, "train.py", *flags.split(), cwd=here)

    assert (outcome.status, outcome.stdout) == (3, "")
    assert difference in outcome.stderr.replace(f"{here}/", "")
    assert "--train-on" in outcome.stderr and "another --checkpoint-dir" in outcome.stderr
    assert snapshot(here) == before


HIDDEN = """
import sys
import numpy as np
import tensorflow as tf

words, w = open("words.txt").read().split(), tf.Variable([0.0, 0.0])
x = {}
train = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(w * tf.cast(x, "float32")))
with tf.Session() as session:
    session.run([w.initializer, tf.tables_initializer()])
    for _ in range(3):
        session.run(train)
"""
TABLE = "tf.lookup.StaticHashTable(tf.lookup.{}, 0).lookup(tf.constant(['a', 'b']))"
SIGN = "np.int64([1, 2]) * int(sys.argv[1][-1])"


@pytest.mark.parametrize(
    "x, flag, difference",
    [
        (TABLE.format("TextFileInitializer('words.txt', tf.string, -2, tf.int64, -1)"), 1, "fills"),
        (TABLE.format("KeyValueTensorInitializer(words, [0, 1])"), 1, "fills the table"),
        ("tf.py_func(lambda: np.argsort(words), [], tf.int64)", 1, "behind PyFunc:0 returns other"),
        (f"tf.py_func(lambda: {SIGN}, [], tf.int64)", 2, "behind PyFunc:0 returns other"),
        (f"tf.py_func(lambda: {SIGN}, [], tf.int64, stateful=False)", 2, "cannot be shown"),
    ],
)
def test_difference_that_no_feed_shows(forked, tmp_path, x, flag, difference):
    write(tmp_path / "train.py", HIDDEN.format(x))
    write(tmp_path / "words.txt", "a\nb\n")
    for _ in "ab":
        forked(*RUN, "train.py", "--scale=1", cwd=tmp_path).succeeded()
    write(tmp_path / "words.txt", "b\na\n")

    outcome = forked(*RUN, "train.py", f"--scale={flag}", cwd=tmp_path)

    assert outcome.status == 3 and difference in outcome.stderr


@pytest.mark.every_stack
def test_other_data_behind_a_loader_with_one_worker(forked, tmp_path):
    write(
        tmp_path / "train.py",
        """
        import os
        import numpy as np
        import tensorflow as tf

        class Batches(tf.keras.utils.Sequence):
            def __len__(self):
                return 50

            def __getitem__(self, number):
                return np.ones([2, 1]), np.full([2, 1], float(os.environ["LABEL"]))

        model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1])])
        model.compile("sgd", "mse")
        model.fit(Batches(), verbose=0)
        """,
    )
    forked(*RUN, "train.py", cwd=tmp_path, env={"LABEL": 1}).succeeded()

    outcome = forked(*RUN, "train.py", cwd=tmp_path, env={"LABEL": 2})

    assert outcome.status == 3 and "before the first step, it feeds" in outcome.stderr


PASSES = """
import os, signal, threading
import tensorflow as tf

EPOCHS = 3
rows = tf.data.Dataset.range(5).repeat(EPOCHS).batch(2)
{}
loss = tf.reduce_sum(tf.Variable(1.0) * tf.cast(x, "float32"))
train, session = tf.train.GradientDescentOptimizer(0.1).minimize(loss), tf.Session()
session.run(tf.global_variables_initializer())
tf.train.start_queue_runners(session)
for step in range(-(-5 * EPOCHS // 2)):
    if str(step) == os.environ.get("SUMMARY_AT"):
        summarising = threading.Thread(target=session.run, args=[loss])
        summarising.start(), summarising.join()
    if str(step) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    session.run(train)
"""
ONE_SHOT = "x = tf.data.make_one_shot_iterator({}).get_next()"


@pytest.mark.parametrize(
    "x, is_short",
    [
        (ONE_SHOT.format("rows"), True),
        ("x = tf.train.range_input_producer(5).dequeue_many(2)", False),
    ],
)
def test_more_epochs_by_an_edit(forked, tmp_path, x, is_short):
    write(tmp_path / "train.py", PASSES.format(x))
    forked(*RUN, "train.py", cwd=tmp_path).succeeded()
    write(tmp_path / "train.py", PASSES.format(x).replace("EPOCHS = 3", "EPOCHS = 4"))

    longer = forked(*RUN, "train.py", cwd=tmp_path).succeeded()

    assert "2 training steps ran" in longer.stderr and ("short batch" in longer.stderr) == is_short


def test_thread_that_takes_batches_beside_the_steps_is_no_departure(forked, tmp_path):
    write(tmp_path / "train.py", PASSES.format(ONE_SHOT.format("rows.repeat()")))
    command = [*RUN, "--checkpoint-every=0", "train.py"]
    forked(*command, cwd=tmp_path, env={"SUMMARY_AT": 2, "KILL_AT": 5}).was_killed()

    resumed = forked(*command, cwd=tmp_path).succeeded()

    assert "3 training steps ran" in resumed.stderr and "other batches" in resumed.stderr


def test_change_that_the_steps_so_far_do_not_show_is_no_departure(forked, here):
    script = here / "train.py"
    script.write_text(f"# A comment.\n{script.read_text()}")

    longer = forked(*RUN, "train.py", "--steps=14", cwd=here)

    assert longer.json() == forked("run", "--plain", "train.py", "--steps=14", cwd=here).json()


def test_train_on_is_the_way_forward_that_the_refusal_names(forked, here):
    outcome = forked(*RUN, "--train-on", "train.py", "--sign=-1", cwd=here).succeeded()

    assert "at step 10" in outcome.stderr and "10 training steps ran" in outcome.stderr
    assert json.loads(max((here / "saved").glob("*.json")).read_text())["step"] == 20


def test_replicas_do_not_resume_a_split_run(forked, here):
    outcome = forked(*RUN, "--mode=replicate", "train.py", cwd=here, ranks=2)

    assert outcome.status == 3 and "this is a run of 2 replica(s)" in outcome.stderr


def test_checkpoint_without_its_journal_is_refused(forked, here):
    shutil.rmtree(here / "saved/replay-0")

    outcome = forked(*RUN, "train.py", cwd=here)

    assert outcome.status == 3 and "lacks its journal" in outcome.stderr


def test_training_in_several_threads_says_at_once_that_it_cannot_be_replayed(forked, tmp_path):
    write(
        tmp_path / "train.py",
        """
        import threading, time
        import tensorflow as tf

        pause = tf.py_func(lambda: time.sleep(0.2) or 1.0, [], tf.float64)
        loss = tf.Variable(1.0, dtype="float64") * pause
        train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        threads = [threading.Thread(target=session.run, args=[train]) for _ in "ab"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        raise SystemExit(5)
        """,
    )

    first, second = (forked(*RUN, "train.py", cwd=tmp_path) for _ in "ab")

    assert "cannot be replayed, since several threads train at once" in first.stderr
    assert second.status == 5 and "only its variables carry over" in second.stderr
