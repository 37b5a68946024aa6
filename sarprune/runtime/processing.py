"""From 8-bit pixels to the network's input, and from its raw maps to detections."""

from typing import Any, Dict, NamedTuple, Sequence, Tuple

import cv2
import numpy as np

MAX_CANDIDATES = 1000
MAX_DETECTIONS = 300


class Detections(NamedTuple):
    """Boxes (n, 4) as corners x1, y1, x2, y2; scores (n,); class indices (n,)."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def letterbox(image: np.ndarray, size: int) -> Tuple[np.ndarray, np.ndarray]:
    """Fit (height, width, channels) uint8 pixels into the top left of a black (channels, size, size).

    Also returns the (4,) factors that take corners from the image to the result.
    """
    height, width, channels = image.shape
    ratio = size / max(height, width)
    columns, rows = max(1, round(width * ratio)), max(1, round(height * ratio))
    # Bilinear sampling skips pixels, and with them small ships, once it shrinks by more than 2.
    method = cv2.INTER_LINEAR if ratio >= 0.5 else cv2.INTER_AREA
    resized = cv2.resize(image, (columns, rows), interpolation=method).reshape(rows, columns, channels)
    canvas = np.zeros((channels, size, size), np.uint8)
    canvas[:, :rows, :columns] = resized.transpose(2, 0, 1)
    return canvas, np.array([columns / width, rows / height] * 2, np.float32)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def decode(maps: Sequence[np.ndarray], card: Dict[str, Any], conf: float) -> Detections:
    """Turn one image's raw maps, each (channels, rows, columns), into boxes scoring `conf` or more.

    An `anchors` head has, for each anchor, the channels x, y, width, height, objectness, then one for
    each class. With a single class the score is the objectness alone.
    """
    floor = np.log(max(conf, 1e-9) / max(1 - conf, 1e-9))
    parts = []
    for raw, stride, anchors in zip(maps, card["strides"], card["anchors"]):
        raw = raw.reshape((len(anchors), -1, *raw.shape[1:]))
        anchor, row, column = np.nonzero(raw[:, 4] >= floor)
        cells = sigmoid(raw[anchor, :, row, column])
        centres = (cells[:, :2] * 2 - 0.5 + np.stack([column, row], 1)) * stride
        halves = 2 * cells[:, 2:4] ** 2 * np.asarray(anchors)[anchor]
        scores = cells[:, 4] * cells[:, 5:].max(1) if cells.shape[1] > 6 else cells[:, 4]
        parts.append((np.hstack([centres - halves, centres + halves]), scores, cells[:, 5:].argmax(1)))
    boxes, scores, labels = (np.concatenate(part) for part in zip(*parts))
    keep = scores >= conf
    return Detections(boxes[keep].astype(np.float32), scores[keep], labels[keep])


def nms(found: Detections, threshold: float, kind: str) -> Detections:
    """Greedy suppression within each class, best first.

    `diou` takes the squared distance between two centres, over the enclosing box's squared diagonal,
    off their IoU (Zheng et al. 2020), which spares ships that lie side by side.
    """
    order = np.argsort(-found.scores, kind="mergesort")[:MAX_CANDIDATES]
    low, high, labels = found.boxes[order, :2], found.boxes[order, 2:], found.labels[order]
    areas, centres = (high - low).prod(1), (low + high) / 2
    alive = np.ones(len(order), bool)
    keep = []
    while alive.any() and len(keep) < MAX_DETECTIONS:
        best = int(alive.argmax())
        keep.append(order[best])
        shared = np.maximum(np.minimum(high, high[best]) - np.maximum(low, low[best]), 0).prod(1)
        overlap = shared / (areas + areas[best] - shared + 1e-9)
        if kind == "diou":
            diagonal = ((np.maximum(high, high[best]) - np.minimum(low, low[best])) ** 2).sum(1)
            overlap -= ((centres - centres[best]) ** 2).sum(1) / (diagonal + 1e-9)
        alive &= (overlap <= threshold) | (labels != labels[best])
        alive[best] = False
    return Detections(found.boxes[keep], found.scores[keep], found.labels[keep])
