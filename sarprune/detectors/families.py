"""The table of architectures."""

from importlib import import_module

from sarprune.card import ModelCard
from sarprune.detectors.base import Detector
from sarprune.runtime.errors import SarpruneError

FAMILIES = {
    "improved-yolov3": "sarprune.detectors.yolov3:ImprovedYolov3",
    "lmsd-yolo": "sarprune.detectors.lmsd:LmsdYolo",
    "ultralytics": "sarprune.adapters.ultralytics.detector:UltralyticsDetector",
}
"""Name to `module:class`, imported when first used. An adapter adds its own entry."""


def family(name: str) -> type[Detector]:
    if name not in FAMILIES:
        raise SarpruneError(f"There is no detector family {name!r}. Choose from: {', '.join(FAMILIES)}.")
    module, _, attribute = FAMILIES[name].partition(":")
    return getattr(import_module(module), attribute)


def build_detector(card: ModelCard) -> Detector:
    """An untrained, unpruned detector."""
    return family(card.family)(card)
