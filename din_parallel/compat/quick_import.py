"""Spares the import of TensorFlow its garbage collections, which find nothing to free."""

import gc
import sys

import wrapt

# How many objects are made between two collections. Python's default is 700.
_THRESHOLD = 200_000


def install() -> None:
    """Collect seldom until TensorFlow is imported, unless the script chooses a rate of its own."""
    if "tensorflow" in sys.modules:
        return
    usual = gc.get_threshold()[0]

    def restore(_: object) -> None:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(usual)

    gc.set_threshold(_THRESHOLD)
    wrapt.register_post_import_hook(restore, "tensorflow")
