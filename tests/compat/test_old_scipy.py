"""SciPy's image functions, with the results that its release 1.2.3 gives."""

import io

import numpy as np
import pytest

from din_parallel.compat import old_scipy

RAMP = np.array([[-1.0, 0.0], [0.5, 3.0]])


def test_anything_but_bytes_is_stretched_when_it_is_saved():
    for image, expected in [(RAMP, [[0, 64], [96, 255]]), (np.uint8([[3, 9]]), [[3, 9]])]:
        file = io.BytesIO()
        old_scipy.imsave(file, image, "png")
        assert old_scipy.imread(file).tolist() == expected
    assert old_scipy.imread(file, mode="RGB").shape == (1, 2, 3)
    assert old_scipy.imread(file, flatten=True).dtype == np.float32


@pytest.mark.parametrize("size, shape", [(50, (2, 3)), (2.0, (8, 12)), ((5, 7), (5, 7))])
def test_a_size_is_a_percentage_a_factor_or_a_shape(size, shape):
    resized = old_scipy.imresize(np.arange(120.0).reshape(4, 6, 5)[..., 0], size)
    assert (resized.shape, resized.dtype) == (shape, np.uint8)


def test_limits_replace_the_stretching():
    image = old_scipy.toimage(RAMP, cmin=0, cmax=1)
    assert old_scipy.fromimage(image).tolist() == [[0, 0], [128, 255]]
