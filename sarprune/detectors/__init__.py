"""Detectors, their losses and their model files."""

from sarprune.detectors.base import Detector
from sarprune.detectors.families import FAMILIES, build_detector
from sarprune.detectors.model_file import load_model, restore_module, save_model

__all__ = ["FAMILIES", "Detector", "build_detector", "load_model", "restore_module", "save_model"]
