"""Tiles at the model's working scale, held on the device or streamed from disk."""

import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sarprune.card import ModelCard
from sarprune.data.images import open_image
from sarprune.runtime.geometry import letterbox
from sarprune.runtime.pixels import with_channels
from sarprune.training.device import to_device
from sarprune.training.tiles import Tile

MAX_HELD_BYTES = 2**31


def without_ignored(pixels: np.ndarray, tile: Tile) -> np.ndarray:
    """Paint over the regions that are neither ship nor background, but not over the ships in them."""
    if not len(tile.sample.ignored):
        return pixels
    hidden = np.zeros(pixels.shape[:2], bool)
    for boxes, value in ((tile.sample.ignored, True), (tile.sample.boxes[tile.ships], False)):
        for left, top, right, bottom in tile.local(boxes).round().astype(int):
            hidden[top:bottom, left:right] = value
    return np.where(hidden[..., None], np.uint8(0 if hidden.all() else np.median(pixels[~hidden])), pixels)


class ImageStore:
    """Reads each tile once, as `card` places it in the input. `spare` more can be `put` afterwards.

    Past `MAX_HELD_BYTES` the pixels go to a temporary file in `spill`. `padding` is the grey below and
    beside a picture that lies in the corner.
    """

    def __init__(
        self,
        tiles: Sequence[Tile],
        card: ModelCard,
        device: torch.device,
        spill: Path | None = None,
        spare: int = 0,
        padding: int = 0,
    ) -> None:
        self.device, self.shape, count = device, (card.channels, *card.input_shape), len(tiles) + spare
        self.image_bytes, self.lock = int(np.prod(self.shape)), threading.Lock()
        streams = count * self.image_bytes > MAX_HELD_BYTES
        self.file = tempfile.TemporaryFile(dir=spill) if streams else None  # noqa: SIM115
        self.pixels = torch.empty(0 if streams else count, *self.shape, dtype=torch.uint8, device=device)
        self.extents = np.zeros((count, 2), np.float32)
        """Width and height of each picture inside the input."""
        self.cores = np.zeros((count, 4), np.float32)
        """Each tile's core, in the input."""
        self.targets = [np.zeros((0, 5), np.float32)] * count
        """For each tile, (boxes, 5): the class, then the corners in the input."""

        def load(indices: list[int]) -> None:
            with open_image(tiles[indices[0]].sample.image, card.scaling) as image:
                for index in indices:
                    tile = tiles[index]
                    pixels = without_ignored(with_channels(image.read(tile.window), card.channels), tile)
                    canvas, placement = letterbox(pixels, vars(card))
                    boxes = placement.to_input(tile.local(tile.sample.boxes[tile.ships]))
                    self.extents[index] = placement.factors[:2] * pixels.shape[1::-1]
                    if padding:
                        across, down = self.extents[index].round().astype(int)
                        canvas[:, down:] = canvas[..., across:] = padding
                    self.put(index, canvas, np.column_stack([tile.sample.labels[tile.ships], boxes]))
                    self.cores[index] = placement.to_input(tile.core - tile.window[:2] * 2)

        by_image = [list(group) for _, group in groupby(range(len(tiles)), lambda index: tiles[index].sample)]
        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
            list(pool.map(load, by_image))

    def __len__(self) -> int:
        return len(self.targets)

    def put(self, index: int, canvas: np.ndarray, targets: np.ndarray) -> None:
        self.targets[index] = targets.astype(np.float32)
        with self.lock:
            if self.file:
                self.file.seek(index * self.image_bytes)
                self.file.write(canvas.data)
            else:
                self.pixels[index] = torch.from_numpy(canvas)

    def take(self, indices: np.ndarray) -> Tensor:
        """(n, channels, rows, columns) uint8 on the device."""
        if not self.file:
            return self.pixels.index_select(0, to_device(indices, self.device))
        images = np.empty((len(indices), *self.shape), np.uint8)
        for image, index in zip(images, indices, strict=True):
            self.file.seek(int(index) * self.image_bytes)
            self.file.readinto(image.data)
        return to_device(images, self.device)


def pad_targets(targets: Sequence[np.ndarray], step: int = 1) -> np.ndarray:
    """(images, slots, 5), with class -1 in the empty slots. The slots are a multiple of `step`."""
    slots = -(-max(1, *map(len, targets)) // step) * step
    padded = np.tile(np.array([-1, 0, 0, 1, 1], np.float32), (len(targets), slots, 1))
    for row, boxes in zip(padded, targets, strict=True):
        row[: len(boxes)] = boxes
    return padded
