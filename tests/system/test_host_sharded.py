"""`--host-sharded` on three real ranks: two on host `left` and, between them, one on `right`.

A host is a name, from a UTS namespace, and a working directory.
"""

import pickle
import subprocess

import launching
import numpy as np
import pytest
from conformance import SCRIPTS, Results
from dealt_batches import records_of, steps_of

ALL = list(range(48))
NAMESPACE = ["unshare", "--map-root-user", "--uts"]
# Each folder's files on each host, as ranges of records.
PARTS = {
    "uneven": {"left": [(0, 10), (10, 13)], "right": [(13, 48)]},
    "even": {"left": [(0, 16), (16, 32)], "right": [(32, 48)]},
    "scarce": {"left": [(0, 48)], "right": []},
    "copied": {"left": [(0, 48)], "right": [(0, 48)]},
}


def write_records(directory, ranges):
    directory.mkdir(parents=True)
    for number, bounds in enumerate(ranges):
        (directory / f"{number}.txt").write_text("".join(f"{r:03}\n" for r in range(*bounds)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if subprocess.run([*NAMESPACE, "hostname", "left"], capture_output=True).returncode:
        pytest.skip("cannot make a UTS namespace")
    root = tmp_path_factory.mktemp("hosts")
    write_records(root / "whole", [(0, 20), (20, 48)])
    for host in ("left", "right"):
        for folder, parts in PARTS.items():
            write_records(root / host / "part" / folder, parts[host])
        write_records(root / host / "store", PARTS["uneven"][host])
        (root / host / "link").symlink_to("part/uneven")
        (root / host / "part/linked").mkdir()
        for file in (root / host / "store").iterdir():
            (root / host / "part/linked" / file.name).symlink_to(file)
    write_records(root / "left/rare", [(0, 1)])
    on_host = launching.write_program(
        root / "on-host",
        """
        [ $OMPI_COMM_WORLD_RANK = 1 ] && host=right || host=left
        hostname $host && cd $host && exec "$@"
        """,
    )
    command = [*launching.mpirun(3), "--mca", "btl_vader_single_copy_mechanism", "none"]
    command += [*NAMESPACE, on_host, *launching.DIN_PARALLEL, "run", "--mode", "replicate"]
    command += ["--host-sharded", "part", "--host-sharded", "rare"]
    command += [SCRIPTS / "host_sharded.py", root / "PID.pickle"]
    outcome = launching.execute(command, cwd=root, env={"RECORDS": root}, timeout=400)
    paths = list(root.glob("*.pickle"))
    assert len(paths) == 3, outcome.stderr
    return [Results(outcome, pickle.loads(path.read_bytes())) for path in paths]


def passes(ranks, name):
    """The records of all ranks in each."""
    found = [sorted(records_of(shards)) for shards in zip(*(rank.value(name) for rank in ranks))]
    assert found
    return found


@pytest.mark.parametrize(
    "name",
    [
        "constant_names",
        "even_files",
        "listed_and_shuffled",
        "through_a_link",
        "links_to_a_store",
        "names_joined_in_the_pipeline",
        "names_inside_a_function",
        "fed_names_of_either_kind",
        "files_of_every_host",
        "out_of_the_part_by_two_dots",
        "array_of_every_host",
        "adapter_files",
        "adapter_rows_of_every_host",
    ],
)
def test_every_record_is_used_by_one_rank(ranks, name):
    assert all(records == ALL for records in passes(ranks, name))
    assert {rank.cases[name]["dropped"] for rank in ranks} == {0}


def test_a_hosts_ranks_take_its_batches_in_turn(ranks):
    firsts = sorted(rank.value("even_files")[0][:2] for rank in ranks)

    assert [[batch[0] for batch in own] for own in firsts] == [[0, 8], [4, 12], [32, 36]]


def test_batches_that_are_handed_on_count_once_in_the_gradient(ranks):
    steps, changes = zip(*(rank.value("summed_loss") for rank in ranks))
    gradients = [np.average([*map(sum, s)], weights=[*map(len, s)]) for s in steps_of(steps)]

    assert sorted(records_of(steps)) == ALL
    assert changes == pytest.approx([0.05 * sum(gradients)] * 3, rel=1e-5)


def test_keras_trains_on_every_record(ranks):
    for rank in ranks:
        assert rank.value("keras_fit") == pytest.approx(sum(ALL) / 12, rel=1e-5)


def test_no_batch_of_a_fixed_size_is_dropped(ranks):
    (records,) = passes(ranks, "whole_batches_only")

    # The hosts have 2 and 5 whole batches of 6.
    assert records == ALL[:12] + ALL[13:43]
    assert ranks[0].cases["whole_batches_only"]["dropped"] == 0


@pytest.mark.parametrize(
    "name, reason",
    [
        ("empty_host", "where host right has no file for it"),
        ("mixed_files", "mixes part or rare"),
        ("mixed_with_an_array", "mixes part or rare"),
        ("mixed_iterators", "sharded in different ways"),
        ("copies", "reads the same file 0.txt on hosts left and right"),
        ("converted_from_the_part", "reads files outside part or rare that differ"),
        ("array_from_the_part", "loads its host's part of part or rare in Python"),
        ("generator_from_the_part", "gets its data from Python"),
        ("rows_looked_up_in_python", "gets its data from Python"),
        ("rows_fed_beside_the_input", "gets its batches from Python"),
        ("mean_in_the_pipeline", "use a value that differs between hosts left and right"),
        ("mean_in_the_model", "is a constant that differs between hosts left and right"),
        ("vocabulary", "is a constant that differs between hosts left and right"),
        ("vocabulary_of_addresses", "is a constant that differs"),
        ("vocabulary_file", "is a constant that differs"),
        ("zipped_files", "pairs the rows of different files"),
        ("paired_iterators", "pairs the rows of different files"),
        ("adapter_rows", "Shard the list of files"),
        ("adapter_dataset", "Pass it the list of files"),
    ],
)
def test_what_would_train_on_the_wrong_data_is_refused_on_every_rank(ranks, name, reason):
    for rank in ranks:
        assert reason in rank.cases[name].get("failure", "")
    assert ranks[0].outcome.status == 3


@pytest.mark.parametrize(
    "warning",
    [
        "host right has no file in rare",
        "a rank of host left has 19% of the bytes",
        "gets that part's count",
        "counts in each host's own part",
        "an evaluation reads part or rare",
    ],
)
def test_departures_from_one_process_are_named_once(ranks, warning):
    assert ranks[0].outcome.stderr.count(warning) == 1


def test_a_host_with_files_is_not_said_to_have_none(ranks):
    assert ranks[0].outcome.stderr.count("has no file in") == 1
