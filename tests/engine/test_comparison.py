import numpy as np
import pytest

from din_parallel.engine.comparison import differences, worst_of

RIGHT = np.array([3.0, 4.0], np.float32)


def worst_mismatch(expected, actual):
    return worst_of(differences(expected, actual))


@pytest.mark.parametrize(
    "other, agrees",
    [
        (RIGHT * 1.0005, True),
        (RIGHT * 1.002, False),
        (np.array([3.0, np.nan]), False),
        (RIGHT[:1], False),
    ],
)
def test_one_tensor(other, agrees):
    assert (worst_mismatch([[RIGHT]], [[other]]) is None) == agrees


def test_a_tiny_tensor_is_judged_beside_the_others():
    tiny = np.float32(1e-9)

    assert worst_mismatch([[RIGHT], [tiny]], [[RIGHT], [-tiny]]) is None
    assert worst_mismatch([[RIGHT], [tiny]], [[RIGHT], [np.float32(1e-4)]]).position == 1


def test_sparse_updates_are_compared_by_their_effect():
    twice = np.array([[2, 2]]), np.array([[[1.0], [2.0]]])

    assert worst_mismatch([twice], [(np.array([0, 2]), np.array([[0.0], [3.0]]))]) is None
    assert worst_mismatch([twice], [(np.array([0, 2]), np.array([[3.0], [0.0]]))])
