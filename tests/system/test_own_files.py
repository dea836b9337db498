"""A resumed run leaves the script's files as an unbroken one does, and loses none of the user's."""

import tarfile

import numpy as np
import pytest
from launching import snapshot, write

LOOP = """
import json, os, shutil, signal, time
import numpy as np
import tensorflow as tf

def kill(moment):
    if os.environ.get("KILL_AT") == str(moment):
        os.kill(os.getpid(), signal.SIGKILL)

rows, first = np.ones([12, 2], "float32"), 0
x = tf.placeholder("float32", [2], "x")
{before}
w = tf.Variable(0.0)
train = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(tf.square(x - w)))
session, saver = tf.Session(), tf.train.Saver()
session.run(w.initializer)
{restore}
for epoch in range(first, 4):
    for step in range(3 * epoch, 3 * epoch + 3):
        kill(step)
        session.run(train, {{x: rows[step]}} if x.op.type == "Placeholder" else None)
    {each_epoch}
print(json.dumps(float(session.run(w))))
"""
ARCHIVE = "saver.save(session, 'out/model'); shutil.make_archive(str(epoch), {!r}, 'out')"
TWELVE_STEPS = pytest.approx(1 - 0.6**12)


@pytest.fixture
def script(forked, tmp_path):
    def prepare(before="", each_epoch="", restore="", directory="saved", every=0):
        source = LOOP.format(before=before, each_epoch=each_epoch, restore=restore)
        write(tmp_path / "train.py", source)
        command = ["run", "--checkpoint-dir", directory, f"--checkpoint-every={every}", "train.py"]
        return lambda **variables: forked(*command, cwd=tmp_path, env=variables)

    return prepare


def test_data_that_is_only_opened_for_writing_is_never_rewound(script, tmp_path):
    run, data = script("rows = np.memmap('data', 'float32', shape=(12, 2))"), tmp_path / "data"
    np.ones(24, "float32").tofile(data)
    run(KILL_AT=5).was_killed()
    np.zeros(24, "float32").tofile(data)
    before = snapshot(tmp_path)

    assert run().status == 3 and snapshot(tmp_path) == before

    np.repeat(np.float32([1, 0]), [22, 2]).tofile(data)
    run(KILL_AT=8).was_killed()
    assert run().json() == pytest.approx((1 - 0.6**11) * 0.6)


def test_data_that_the_script_changes_in_place_is_changed_once(script, tmp_path):
    run = script("rows = np.memmap('data', 'float32', shape=(12, 2)); rows /= 4")
    np.full(24, 4, "float32").tofile(tmp_path / "data")
    run(KILL_AT=5).was_killed()

    assert run().json() == TWELVE_STEPS
    assert (np.fromfile(tmp_path / "data", "float32") == 1).all()


def test_mapped_output_is_still_written_after_a_replay_on_another_file_system(script, tmp_path):
    run = script("seen = np.memmap('seen', 'int8', 'w+', shape=4)", "seen[epoch] = epoch + 1")
    run(KILL_AT=5).was_killed()

    run(TMPDIR="/dev/shm").succeeded()

    assert (tmp_path / "seen").read_bytes() == bytes([1, 2, 3, 4])


@pytest.mark.parametrize("every", [0, 300])
def test_log_with_one_line_so_far_has_each_line_once(script, tmp_path, every):
    run = script(each_epoch="print(epoch, file=open('log', 'a'))", every=every)
    run(KILL_AT=5).was_killed()

    run().succeeded()

    assert (tmp_path / "log").read_text().split() == [*"0123"]


def test_archives_of_saves_that_are_gone_stay_whole(script, tmp_path):
    run = script(each_epoch=ARCHIVE.format("gztar"))
    run(KILL_AT=10).was_killed()

    run().succeeded()

    for epoch in range(4):
        with tarfile.open(tmp_path / f"{epoch}.tar.gz") as file:
            data = file.extractfile("./model.data-00000-of-00001").read()
        assert np.frombuffer(data, "float32") == pytest.approx([1 - 0.6 ** (3 * epoch + 3)])


def test_archive_that_cannot_be_made_again_is_missing_rather_than_wrong(script, tmp_path):
    run = script(each_epoch=ARCHIVE.format("tar"))
    run(KILL_AT=10).was_killed()
    (tmp_path / "0.tar").unlink()

    assert "0.tar is missing" in run().succeeded().stderr
    assert sorted(path.stem for path in tmp_path.glob("*.tar")) == [*"123"]


def test_each_start_keeps_what_it_replaces(script, tmp_path):
    run, log = script("log = open('log', 'a', 1); log.write('start\\n')"), tmp_path / "log"
    for step, line in ((3, "first"), (6, "second")):
        run(KILL_AT=step).was_killed()
        log.write_text(f"{log.read_text()}{line}")

    run().succeeded()

    kept = sorted(tmp_path.glob("saved/replaced-*/**/log"))
    assert [path.read_text() for path in kept] == ["start\nfirst", "start\nsecond"]


@pytest.mark.parametrize("directory", ["saved", "out/saved"])
def test_script_clears_a_directory_that_was_there_before_it(script, tmp_path, directory):
    clear, save = "shutil.rmtree('out'); os.mkdir('out')", "saver.save(session, 'out/model', epoch)"
    run = script(clear, save, directory=directory)
    write(tmp_path / "out/old.txt", "of an earlier run")
    run(KILL_AT=5).was_killed()

    assert run().json() == TWELVE_STEPS
    assert len(list(tmp_path.glob("out/model-?.index"))) == 4


def test_script_insists_on_making_its_directory(script, tmp_path):
    run = script("os.makedirs('out/samples'); open('out/config.json', 'w').write('{}')")
    run(KILL_AT=5).was_killed()

    assert run().json() == TWELVE_STEPS and (tmp_path / "out/samples").is_dir()


def test_cache_that_took_random_draws_in_a_script_with_a_summary_writer(script):
    run = script(
        "os.path.exists('cache.npy') or np.save('cache.npy', np.random.rand(3))\n"
        "writer = tf.summary.FileWriter('log')",
        restore="rows = np.random.rand(12, 2)",
    )
    run(KILL_AT=5).was_killed()

    assert "replayed 5 training steps" in run().succeeded().stderr


# Only the first start takes long enough, and only the first of its models is the best.
TIMED = """time.sleep(float(os.environ.get("PAUSE", 0)) * (epoch == 0))
    if {} or epoch == 3:
        if session.run(w) < best:
            best = session.run(w); saver.save(session, "out/best")"""
THREE_STEPS = pytest.approx(1 - 0.6**3)


def test_timed_evaluation_is_replayed_and_its_best_model_stays(script, tmp_path):
    run = script(
        restore="best, last = 9, time.time()", each_epoch=TIMED.format("time.time() > last + 1")
    )
    run(KILL_AT=8, PAUSE=1.1).was_killed()

    assert "warning" not in run().succeeded().stderr
    assert np.fromfile(tmp_path / "out/best.data-00000-of-00001", "float32")[0] == THREE_STEPS


def test_save_that_a_replay_skips_is_kept_aside(script, tmp_path):
    run = script(restore="best = 9", each_epoch=TIMED.format("'PAUSE' in os.environ"))
    run(KILL_AT=8, PAUSE=0).was_killed()

    assert "replaced-1" in run().succeeded().stderr
    (kept,) = tmp_path.glob("saved/replaced-1/**/best.data-*")
    assert np.fromfile(kept, "float32")[0] == THREE_STEPS


def test_kill_right_after_the_scripts_first_record_of_its_epoch(script):
    restore = (
        "if os.path.exists('state.json'):\n"
        "    first = json.load(open('state.json'))['epoch']; saver.restore(session, './model')"
    )
    record = (
        "saver.save(session, './model'); "
        "json.dump({'epoch': epoch + 1}, open('state.json', 'w')); kill('saved')"
    )
    run = script(each_epoch=record, restore=restore)
    run(KILL_AT="saved").was_killed()

    assert run().json() == TWELVE_STEPS


def test_cache_of_a_pipeline_that_was_half_written(script):
    cached = "tf.data.Dataset.from_tensor_slices(rows).cache('./cache')"
    run = script(f"x = tf.data.make_one_shot_iterator({cached}).get_next()")
    run(KILL_AT=4).was_killed()

    assert run().json() == TWELVE_STEPS
