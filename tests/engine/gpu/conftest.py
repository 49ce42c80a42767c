"""These tests run on a GPU where there is one, and else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
