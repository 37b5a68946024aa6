"""Small detectors for tests."""

import torch

from sarprune.card import ModelCard
from sarprune.detectors import build_detector
from sarprune.prune.recalibrate import recalibrate

ANCHORS = [[[6, 6], [6, 12], [12, 6]], [[20, 20], [16, 32], [32, 16]], [[48, 48], [40, 80], [80, 40]]]
SMALL = {
    "improved-yolov3": {"width": 0.0625, "depths": [0, 1, 1, 0, 1], "stem_stride": 2},
    "lmsd-yolo": {"width": 0.125},
}


def card(family="improved-yolov3", *, classes=("ship",), channels=1, **config):
    return ModelCard(
        family=family,
        config=config,
        classes=list(classes),
        channels=channels,
        imgsz=64,
        chip_size=64,
        anchors=ANCHORS,
    )


def small_detector(family="improved-yolov3", **changes):
    """Every parameter is disturbed, since equal starting values would hide a channel in the wrong place."""
    torch.manual_seed(0)
    model = build_detector(card(family, **(SMALL[family] | changes)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    recalibrate(model, torch.rand(8, model.card.channels, 64, 64))
    return model


def example(imgsz, batch=1):
    return torch.rand(batch, 1, imgsz, imgsz, generator=torch.Generator().manual_seed(1))
