"""The labelled image, and a dataset of them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sarprune.runtime.errors import SarpruneError


@dataclass(frozen=True, eq=False)
class Sample:
    image: Path
    boxes: np.ndarray
    """(n, 4) float32 corners x1, y1, x2, y2 in the image's own pixels, as the label file has them."""
    labels: np.ndarray
    """(n,) int64 indices into the dataset's classes."""


@dataclass(frozen=True)
class Dataset:
    root: Path
    classes: list[str]
    splits: dict[str, list[Sample]]
    simulated: bool = False

    def split(self, name: str) -> list[Sample]:
        if name not in self.splits:
            raise SarpruneError(f"{self.root} has no split {name!r}. Choose from: {', '.join(self.splits)}.")
        return self.splits[name]
