"""What replicate mode refuses. One launch has every case, since the script catches each refusal."""

import numpy as np
import pytest
from replicas import run_replicas


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("obstacles")


@pytest.fixture(scope="module")
def replicas(directory):
    return run_replicas("replicated_obstacles.py", directory, 2, {})


@pytest.mark.parametrize(
    "name, reason",
    [
        ("keras_fits_arrays", "gets its batches from Python"),
        ("fed_batches", "batches from Python.*split mode.*adapter API"),
        ("labels_fed_beside_wired_rows", "batches from Python"),
        ("batches_from_a_py_func", "batches from Python"),
        ("queue", "not from a plain tf.data iterator"),
        ("gradient_by_hand", "a gradient that the ranks have not reduced"),
        ("gradient_of_an_intermediate", "a gradient that the ranks have not reduced"),
        ("update_chosen_by_own_rows", "each rank would choose by its own rows"),
        ("state_of_dealt_batches", "'state'.*carries state from each batch to the next"),
        ("state_fed_back", "'carried'.*fed from the rank's own last batch"),
        ("data_differ_between_ranks", "different data or files on different ranks"),
        ("cache_in_a_file", "cached in a file"),
        ("restored_position", "after restoring its position"),
        ("drift_before_a_step", "on rank 1, the variable weight differs"),
        ("drift_before_a_save", "on rank 1, the variable weight differs"),
    ],
)
def test_refusal(replicas, name, reason):
    for replica in replicas:
        with pytest.raises(AssertionError, match=f"(?s)Refusal: .*{reason}"):
            replica.value(name)


def test_a_swallowed_refusal_fails_the_run_and_the_first_is_told_once(replicas):
    outcome = replicas[0].outcome

    assert outcome.status == 3
    for words in ("gets its batches from Python", "split mode", "adapter API"):
        assert outcome.stderr.count(words) == 1


def test_replicas_that_differ_are_not_saved(replicas, directory):
    assert list(directory.glob("position*")) and not list(directory.glob("drifted*"))


@pytest.mark.parametrize("name", ["record_of_own_rows", "state_of_own_shard", "noise_of_each_rank"])
def test_each_rank_keeps_what_belongs_to_its_own_rows(replicas, name):
    (state, weights), (other_state, other_weights) = (replica.value(name) for replica in replicas)

    np.testing.assert_equal(weights, other_weights)
    assert np.abs(state - other_state).max() > 0.1
    assert "holds state for each row" in replicas[0].outcome.stderr
