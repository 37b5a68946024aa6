"""The rule that turns a SAR file's pixels into the 8 bits that the network sees."""

from typing import Any, Dict, Optional

import numpy as np

DEFAULT_SCALING = {"units": "auto", "sea_grey": 24.0}  # type: Dict[str, Any]


def to_8bit(pixels: np.ndarray, channels: int = 1, scaling: Optional[Dict[str, Any]] = None) -> np.ndarray:
    """(height, width) or (height, width, bands) of any type to (height, width, channels) uint8."""
    rule = dict(DEFAULT_SCALING, **(scaling or {}))
    if pixels.ndim == 3:
        pixels = pixels[..., 0]
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float32))
        pixels = np.clip(pixels * (rule["sea_grey"] / np.median(pixels)), 0, 255).astype(np.uint8)
    return np.repeat(pixels[..., None], channels, 2)
