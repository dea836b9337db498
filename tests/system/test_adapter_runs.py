"""The adapter API when a rank stops early, and on DIN."""

import re
import shutil
from pathlib import Path

import launching
import numpy as np
import pytest
from conformance import assert_same
from din_data import DIN_DIRECTORY, Trained, write_synthetic
from launching import write

PATCH = Path(__file__).parents[2] / "examples" / "din_adapter.patch"


@pytest.mark.parametrize(
    "stop, status, message",
    [
        ("break", 3, "rank 0 is at a training step, and rank 1 at the end of the script"),
        ("raise KeyError('odd')", 1, "KeyError: 'odd'"),
    ],
)
def test_rank_that_stops_early_ends_the_job(tmp_path, stop, status, message):
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        import din_parallel as dp
        dp.init()
        import tensorflow as tf

        rows = dp.shard(tf.data.Dataset.range(100)).batch(2)
        batch = tf.data.make_one_shot_iterator(rows).get_next()
        x, w = tf.placeholder(tf.float32, [None]), tf.Variable(0.0)
        optimizer = dp.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
        update = optimizer.minimize(tf.reduce_mean(x * w))
        with tf.Session() as session, ThreadPoolExecutor(1) as reader:
            session.run(w.initializer)
            for step in range(5):
                if dp.rank() and step == 3:
                    {stop}
                session.run(update, {{x: reader.submit(session.run, batch).result()}})
        """

    outcome = launching.adapted(write(tmp_path / "a.py", script))

    assert outcome.status == status
    assert outcome.stderr.count(message) == 1
    assert outcome.stderr.count("Traceback") == (status == 1)


def test_din_ported_in_ten_lines_has_the_result_of_one_process(tmp_path):
    ported = shutil.copytree(DIN_DIRECTORY, tmp_path / "legacy" / "din")
    launching.execute(["git", "apply", PATCH], cwd=tmp_path).succeeded()
    # A line that is replaced counts once.
    changes = re.findall(r"((?:^-(?!--).*\n)*)((?:^\+(?!\+\+).*\n)*)", PATCH.read_text(), re.M)
    assert sum(max(old.count("\n"), new.count("\n")) for old, new in changes) <= 10
    # Each epoch ends in a short batch, which is uneven.
    data_dir = write_synthetic(tmp_path / "data", 24 * 12 + 5, 46)

    def train(launch, directory, batch, *more):
        model_dir = tmp_path / f"model{batch}"
        flags = [f"--data_dir={data_dir}", f"--model_dir={model_dir}", f"--batch_size={batch}"]
        flags += ["--learning_rate=0.1", "--epochs=2", "--log_every=1"]
        return Trained(launch(directory / "train.py", *flags, *more).succeeded(), model_dir)

    start = []
    if launching.ON_TF1:
        # It seeds an op by the number of ops before it, and `shard` adds some.
        first = train(launching.plain, DIN_DIRECTORY, 1, "--max_steps=1", "--learning_rate=0")
        start = [f"--restore={first.model_dir}/final"]

    ours = train(launching.adapted, ported, 6, *start)
    plain = train(launching.plain, DIN_DIRECTORY, 12, *start)

    assert len(plain.printed(r"loss (\S+)")) == 50
    for rank in (0, 1):
        for pattern in (r"step \d+ loss (\S+)", r"test AUC (\S+)"):
            assert_same(ours.printed(rf",{rank}\]<stdout>:{pattern}"), plain.printed(pattern))
    assert_same(ours.variables(), plain.variables())
    assert np.abs(ours.variables()["item_b"]).max() > 0.01
    assert len(list(ours.model_dir.glob("events*"))) == 1
    assert (ours.model_dir / "export" / "saved_model.pb").exists()
    for path in filter(Path.is_file, ours.model_dir.rglob("*")):
        assert not re.search(rb"Horovod|din_parallel_\d", path.read_bytes()), path
