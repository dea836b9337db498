"""The rivals in benchmarks/rivals, in real processes, against legacy/din in one."""

import pickle
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import launching
import numpy as np
import pytest
from din_data import DIN_DIRECTORY, write_synthetic

RIVALS = Path(__file__).resolve().parents[2] / "benchmarks" / "rivals"
# Batches of 11 rows and of 1: two devices get unequal shares, and then one gets none.
ROWS = {1: 11, 2: 11, 3: 1, 4: 11}
FLAGS = ["--batch_size=11", "--eval_batch_size=22", "--learning_rate=0.1", "--log_every=1"]
STRATEGIES = {
    "multiworker": (["custom", "keras"], 2),
    "mirrored": (["custom", "keras"], 2),
    "one": (["keras", "custom"], 1),
}
TF2 = pytest.mark.skipif(launching.ON_TF1, reason="stack: a TensorFlow 2 program")

# Leaves the checkpoint `start`, and what legacy/din makes of it after 0, 1, ... steps. The second
# batch is the first again, because a resumed run starts the records over.
REFERENCE = """
    import pickle, sys
    from pathlib import Path
    import numpy as np
    import tensorflow as tf
    from metrics import auc
    from model import DeepInterestNetwork
    from records import BatchReader, _write_split, read_statistics

    data, out = map(Path, sys.argv[1:])
    tf.set_random_seed(1)
    readers = BatchReader(data / "train", 11), BatchReader(data / "test", 100)
    model = DeepInterestNetwork(*read_statistics(data)[:2])
    operations = tf.get_default_graph().get_operations()
    (norm,) = (op.outputs[0] for op in operations if op.name == "global_norm/global_norm")
    variables = {variable.op.name: variable for variable in tf.global_variables()}
    random = np.random.RandomState(0)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        # Zeros and ones would hide a variable that is ignored or swapped.
        for name, value in sorted(session.run(variables).items()):
            if value.ndim == 1:
                variables[name].load(value + random.uniform(-0.2, 0.2, value.shape), session)
            elif value.ndim == 2:
                # The same on every stack, and steep enough for some steps to be clipped.
                gain = 4 if name == "f3/kernel" else 1
                spread = 0.5 if "emb" in name else gain / len(value) ** 0.5
                variables[name].load(random.normal(0, spread, value.shape), session)
        tf.train.Saver().save(session, str(out / "start"), write_meta_graph=False)
        (full, short), (test,) = (list(reader.batches(session)) for reader in readers)
        test.lengths[0] = 0
        _write_split(data / "test", test)

        def state(**more):
            scores = model.predict(session, test)
            values = session.run(variables)
            return dict(more, scores=scores, auc=auc(test.labels, scores), variables=values)

        states = [state()]
        for batch in (full, full, short, full):
            size = session.run(norm, {**model._feeds(batch), model.labels: batch.labels})
            states.append(state(norm=size, loss=model.train(session, batch, 0.1)))
    (out / "states").write_bytes(pickle.dumps(states))
"""


class Reference(NamedTuple):
    data_dir: Path
    start: Path
    states: list


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    data_dir = write_synthetic(out / "data", train_rows=12, test_rows=45)
    script = launching.write(out / "reference.py", REFERENCE)
    launching.plain(script, data_dir, out, env={"PYTHONPATH": DIN_DIRECTORY}).succeeded()
    return Reference(data_dir, out / "start", pickle.loads((out / "states").read_bytes()))


def tf2(loop, strategy, *flags):
    choices = [f"--loop={loop}", f"--strategy={strategy}"]
    return [sys.executable, RIVALS / "tf2_train.py", *choices, *flags]


def places(reference, model_dir):
    return [f"--data_dir={reference.data_dir}", f"--model_dir={model_dir}", *FLAGS]


def assert_close(actual, expected, what=""):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, err_msg=what)


def check_run(command, reference, model_dir, restore, steps, evaluated, ranks):
    """Run a rival that should take the reference's `steps`, and evaluate after `evaluated`."""
    import tensorflow as tf

    scores = model_dir.with_suffix(".npy")
    flags = [*places(reference, model_dir), f"--restore={restore}", f"--scores={scores}"]
    stdout = launching.execute([*command, *flags]).succeeded().stdout
    states, last = reference.states, reference.states[evaluated[-1]]

    lines = re.findall(r"din-parallel step rows=(\d+) loss=(\S+) ranks=(\d+)$", stdout, re.M)
    assert [(int(rows), int(n)) for rows, _, n in lines] == [(ROWS[s], ranks) for s in steps]
    assert_close([float(loss) for _, loss, _ in lines], [states[s]["loss"] for s in steps])
    aucs = [float(text) for text in re.findall(r"test AUC (\S+)", stdout)]
    # Two scores that rounding swaps move the AUC by a few thousandths.
    assert aucs == pytest.approx([states[step]["auc"] for step in evaluated], abs=0.005)
    assert_close(np.load(scores), last["scores"], "predictions")

    saved = tf.train.load_checkpoint(str(model_dir / "final"))
    assert saved.get_variable_to_shape_map().keys() == last["variables"].keys()
    for name, value in last["variables"].items():
        assert saved.get_tensor(name).dtype == value.dtype, name
        if name != "global_epoch_step":
            assert_close(saved.get_tensor(name), value, name)

    (events,) = model_dir.glob("events.*")
    scalars = {
        (value.tag, event.step): value.simple_value
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
    }
    expected = {("loss", step): states[step]["loss"] for step in steps}
    expected.update({("test_auc", step): auc for step, auc in zip(evaluated, aucs)})
    assert scalars == pytest.approx(expected, abs=1e-5)


def check_predictions(reference, directory):
    command = tf2("keras", "one", "--max_steps=0")
    check_run(command, reference, directory / "model", reference.start, [], [0], ranks=1)


def check_step_then_resume(reference, directory, first, second, ranks):
    one, two = directory / "one", directory / "two"
    check_run([*first, "--max_steps=1"], reference, one, reference.start, [1], [1], ranks)
    resumed = [*second, "--tuned", "--epochs=3", "--max_steps=3", "--eval_every=1"]
    check_run(resumed, reference, two, one / "final", [2, 3, 4], [2, 3, 4], ranks)


@pytest.fixture(scope="module")
def checks(reference, tmp_path_factory):
    """Launches mostly start up, on one core, so two checks run at a time."""
    port = [sys.executable, RIVALS / "horovod_train.py"]
    horovod = [launching.BIN / "horovodrun", "-np", 2, *port], [*launching.mpirun(2), *port]
    jobs = {"horovod": (check_step_then_resume, *horovod, 2)}
    if not launching.ON_TF1:
        for strategy, (loops, ranks) in STRATEGIES.items():
            commands = (tf2(loop, strategy, f"--devices={ranks}") for loop in loops)
            jobs[strategy] = (check_step_then_resume, *commands, ranks)
        jobs["predictions"] = (check_predictions,)
    with ThreadPoolExecutor(2) as pool:
        yield {
            name: pool.submit(check, reference, tmp_path_factory.mktemp(name), *arguments)
            for name, (check, *arguments) in jobs.items()
        }


def test_the_reference_has_steps_with_and_without_clipping(reference):
    norms = [state["norm"] for state in reference.states[1:]]
    assert [norm > 5 for norm in norms] == [False, False, True, True]


@TF2
def test_a_tf1_checkpoint_gives_the_same_predictions(checks):
    checks["predictions"].result()


@TF2
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_loop_steps_like_tf1_and_the_other_resumes(checks, strategy):
    checks[strategy].result()


def test_the_horovod_port_trains_like_one_process(checks):
    checks["horovod"].result()


@TF2
@pytest.mark.parametrize("victim", ["parent", "worker"])
def test_no_worker_outlives_a_killed_process(reference, tmp_path, victim):
    command = tf2("custom", "multiworker", "--epochs=1000000", *places(reference, tmp_path))
    with launching.Launch(command) as launch:
        workers = []
        while len(workers) < 2:
            assert launch.process.poll() is None
            time.sleep(0.05)
            workers = [p for p in launch.processes() if "TF_CONFIG" in p.info["environ"]]
        (launch.process if victim == "parent" else workers[-1]).kill()
        assert launch.finish().status != 0
