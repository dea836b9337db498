import os

import pytest

pytest.register_assert_rewrite("launching")

# Tests start more ranks than most machines have GPUs. Those about GPUs set their own value.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
