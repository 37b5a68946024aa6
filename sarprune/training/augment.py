"""Mosaic augmentation: the host plans it, and the device paints it.

A mosaic is four windows around a random point. Each looks into another image, with its own zoom, flips
and brightness. Coordinates here run from 0 to 1, so one plan serves every input size.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sarprune.training.store import ImageStore
from sarprune.training.tiles import MIN_VISIBLE_SHARE
from sarprune.validation import PositiveAmount, Share

QUADRANTS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    window: PositiveAmount = 3.3
    """A training input is as wide as this many long ships, unless the model's own input is smaller."""
    zoom: PositiveAmount = 1.6
    """Largest magnification, and largest reduction."""
    gain: PositiveAmount = 1.4
    """Largest factor on brightness, either way."""
    on_ship: Share = 0.6
    """Share of windows placed so that they show a ship, of those that are not background."""
    background: Share = 0.15
    """Share of windows on empty tiles, and on places where the model has raised false alarms."""
    anchorages: Share = 0.1
    """Share of the other windows that look into a pasted anchorage."""
    transpose: Share = 0.3
    """Share of mosaics whose axes are swapped."""
    flips_until: Share = 0.8
    """Share of a training that flips images.

    Labels often sit a fraction of a pixel to one side of their ships. Flips hide that convention, so the
    model learns it in the last steps.
    """
    mosaics_until: Share = 1.0
    """Share of a training that has four windows in each input. After it there is one.

    Windows cut ships, which teaches that a fragment at an image's edge is a ship.
    """


def plan_mosaics(
    store: ImageStore,
    indices: np.ndarray,
    aims: np.ndarray,
    view: float,
    settings: Augmentation,
    rng: np.random.Generator,
    progress: float,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Windows (batch, 4, 8) for `paint`, and each mosaic's (boxes, 5) targets.

    `indices` and `aims` come from a `Sampler`, four for each mosaic. Unzoomed, a mosaic is `view` tiles wide.
    """
    count, side = len(indices), store.shape[-1]
    batch = count // 4
    meeting = rng.uniform(0.2, 0.8, (batch, 2)).repeat(4, 0)
    if progress > settings.mosaics_until:
        meeting[:] = 1
    quadrant = np.tile(QUADRANTS, (batch, 1))
    low, high = np.where(quadrant, meeting, 0), np.where(quadrant, 1, meeting)
    zoom = settings.zoom ** rng.triangular(-1, 0, 1, (count, 1)) * 1.15 ** rng.uniform(-1, 1, (count, 2))
    zoom /= view
    span = (high - low) / zoom

    counts = np.array([len(store.targets[index]) for index in indices])
    targets = np.concatenate([store.targets[index] for index in indices])
    boxes = targets[:, 1:].reshape(-1, 2, 2) / side
    slack = store.extents[indices] / side - span
    start = rng.random((count, 2)) * slack
    aimed = np.isfinite(aims[:, 0])
    wanted = aims[aimed] - span[aimed] * rng.uniform(0.15, 0.85, (aimed.sum(), 2))
    start[aimed] = wanted.clip(np.minimum(slack[aimed], 0), np.maximum(slack[aimed], 0))

    flipped = (rng.random((count, 2)) < 0.5) & (progress < settings.flips_until)
    slope = np.where(flipped, -1, 1) / zoom
    offset = start + flipped * span - slope * low
    swapped = (rng.random(batch) < settings.transpose).repeat(4)
    gain = settings.gain ** rng.uniform(-1, 1, count)
    windows = np.column_stack([slope, offset, meeting, gain, swapped]).astype(np.float32)

    owner = np.arange(count).repeat(counts)
    whole = np.sort((boxes - offset[owner, None]) / slope[owner, None], axis=1)
    shown = whole.clip(low[owner, None], high[owner, None])
    visible = np.diff(shown, axis=1).prod((1, 2)) > MIN_VISIBLE_SHARE * np.diff(whole, axis=1).prod((1, 2))
    shown = np.where(swapped[owner, None, None], shown[..., ::-1], shown)
    kept = np.column_stack([targets[:, 0], shown.reshape(-1, 4)])[visible]
    return windows.reshape(batch, 4, 8), np.split(kept, owner[visible].searchsorted(range(4, count, 4)))


def paint(images: Tensor, windows: Tensor, imgsz: int, padding: int = 0) -> Tensor:
    """(batch * 4, channels, side, side) uint8 to (batch, channels, imgsz, imgsz) from 0 to 1."""
    return (paint_by_warping if images.is_cpu else paint_by_sampling)(images, windows, imgsz, padding)


def paint_by_warping(images: Tensor, windows: Tensor, imgsz: int, padding: int) -> Tensor:
    """Window by window, in 8 bits. On a CPU, sampling would take a third of a small network's step."""
    side = images.shape[-1]
    sources = images.unflatten(0, (-1, 4)).numpy()
    mosaics = np.empty((len(windows), images.shape[1], imgsz, imgsz), np.uint8)
    for mosaic, tiles, plans in zip(mosaics, sources, windows.tolist(), strict=True):
        for (right, below), source, plan in zip(QUADRANTS.tolist(), tiles, plans, strict=True):
            slope, offset, meeting, (gain, swapped) = np.reshape(plan, (4, 2))
            column, row = np.ceil(meeting * imgsz - 0.5).astype(int).tolist()
            left, top = column * right, row * below
            window = (mosaic.swapaxes(1, 2) if swapped else mosaic)[
                :, top : imgsz if below else row, left : imgsz if right else column
            ]
            if not window.size:
                continue
            first = (slope * (np.array([left, top]) + 0.5) / imgsz + offset) * side - 0.5
            to_source = np.column_stack([np.diag(slope * side / imgsz), first])
            for plane, picture in zip(window, source, strict=True):
                warped = cv2.warpAffine(
                    picture,
                    to_source,
                    plane.shape[::-1],
                    flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                    borderValue=(padding,),
                )
                plane[:] = cv2.convertScaleAbs(warped, alpha=float(gain))
    return torch.from_numpy(mosaics).float().div_(255)


def paint_by_sampling(images: Tensor, windows: Tensor, imgsz: int, padding: int) -> Tensor:
    """All windows with one `grid_sample`, which a CUDA graph can hold."""
    batch, channels, side = len(windows), images.shape[1], images.shape[-1]
    column = (
        images.view(batch, 4, channels, side, side).transpose(1, 2).reshape(batch, channels, 4 * side, side)
    )
    steps = (torch.arange(imgsz, device=images.device) + 0.5) / imgsz
    right = (steps >= windows[:, 0, 4:5])[:, None]
    below = (steps >= windows[:, 0, 5:6])[:, :, None]

    # Within a window, source x depends on the column alone and source y on the row alone.
    x, y = (windows[..., axis, None] * steps + windows[..., 2 + axis, None] for axis in (0, 1))
    stacked = (y.clamp(0.5 / side, 1 - 0.5 / side) + torch.arange(4, device=images.device)[:, None]) / 4
    y = torch.where((y >= 0) & (y <= 1), stacked, -1.0)

    def across(values: Tensor) -> Tensor:
        top, bottom = (torch.where(right, values[:, None, i + 1], values[:, None, i]) for i in (0, 2))
        return torch.where(below, bottom, top)

    left_y, right_y = (torch.where(below, y[:, i + 2, :, None], y[:, i, :, None]) * 2 - 1 for i in (0, 1))
    grid = torch.stack([across(x * 2 - 1), torch.where(right, right_y, left_y)], -1)
    # Sampling pads with zeros.
    column = column.float().sub_(padding) if padding else column.float()
    mosaics = F.grid_sample(column, grid, align_corners=False).add_(padding)
    mosaics = (mosaics * across(windows[..., 6:7] / 255)[:, None]).clamp_(max=1)
    return torch.where(windows[:, 0, 7, None, None, None] > 0, mosaics.mT, mosaics)
