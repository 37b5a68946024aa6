"""The one image reader, for training, calibration and prediction."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sarprune.runtime.errors import SarpruneError
from sarprune.runtime.pixels import to_8bit


def read_image(path: Path, channels: int = 1, scaling: dict[str, Any] | None = None) -> np.ndarray:
    """Return (height, width, channels) uint8."""
    content = np.fromfile(path, np.uint8)
    pixels = cv2.imdecode(content, cv2.IMREAD_ANYDEPTH) if content.size else None
    if pixels is None:
        raise SarpruneError(f"{path} is not a readable image. Replace it or remove it.")
    return to_8bit(pixels, channels, scaling)
