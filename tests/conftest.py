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


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small simulated dataset, with its validation split."""
    from sarprune.data.simulate import simulate
    from sarprune.data.splits import with_validation

    return with_validation(simulate(tmp_path_factory.mktemp("data") / "scenes", train=80, test=12, size=64))


@pytest.fixture(scope="session")
def new_detector():
    """Makes a tiny improved YOLOv3 with a full-size stem and three residual blocks."""
    import torch

    from sarprune.card import ModelCard
    from sarprune.detectors import build_detector
    from sarprune.runtime.pixels import DEFAULT_SCALING

    def make(imgsz=64, **config):
        torch.manual_seed(0)
        card = ModelCard(
            family="improved-yolov3",
            config={"width": 0.0625, "depths": (0, 1, 2, 0, 0)} | config,
            classes=["ship"],
            imgsz=imgsz,
            chip_size=imgsz,
            anchors=[[[side, side], [2 * side, side], [side, 2 * side]] for side in (5, 10, 20)],
            scaling=DEFAULT_SCALING,
        )
        return build_detector(card)

    return make


@pytest.fixture(scope="session")
def task_for(scenes):
    import torch

    from sarprune.training.detection import DetectionTask

    def make(model, device="cpu"):
        splits = scenes.split("train"), scenes.split("val")
        return DetectionTask(model, *splits, batch=8, device=torch.device(device))

    return make


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
