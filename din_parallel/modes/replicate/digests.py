"""Lets ranks compare arrays without sending them."""

import hashlib

import numpy as np


def digest(array: np.ndarray) -> str:
    flat = array.reshape(-1)
    data = repr(flat.tolist()).encode() if array.dtype == object else flat.tobytes()
    return f"{array.shape} {hashlib.sha1(data).hexdigest()}"
