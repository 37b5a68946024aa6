import os
from pathlib import Path

import pytest

# One thread for each of pytest-xdist's workers, and for the commands that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and "SARPRUNE_DATA" not in os.environ:
        pytest.skip("SARPRUNE_DATA is not set")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def real_data():
    return Path(os.environ["SARPRUNE_DATA"])
