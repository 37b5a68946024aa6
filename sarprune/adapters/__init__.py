"""Detectors that other libraries trained, as sarprune detectors. Each library is an optional extra."""

from pathlib import Path

from sarprune.adapters.ultralytics import load_checkpoint
from sarprune.detectors import Detector, load_model


def open_model(path: Path | str) -> Detector:
    """The detector in one of sarprune's model files, or in an Ultralytics `.pt` file."""
    return load_checkpoint(path) if Path(path).suffix.lower() == ".pt" else load_model(path)
