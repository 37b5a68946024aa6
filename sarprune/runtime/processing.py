"""From 8-bit pixels to the network's input, and from its raw maps to detections."""

import math
from typing import Any, Callable, Dict, List, NamedTuple, Sequence, Tuple

import cv2
import numpy as np

CONF = 0.25
IOU = 0.45
MAX_CANDIDATES = 1000
MAX_DETECTIONS = 300
VOTE_IOU = 0.55
VOTE_SHARE = 0.5
"""A box votes if it has this share of the kept box's score, so the result does not depend on `conf`."""
NMS_BLOCK = 48

Network = Callable[[np.ndarray], List[np.ndarray]]
"""From a (batch, channels, side, side) float32 input to the raw maps, finest first."""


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


def to_input(pixels: np.ndarray) -> np.ndarray:
    """Letterboxed uint8 pixels as the network's float32, from 0 to 1."""
    return np.multiply(pixels, np.float32(1 / 255), dtype=np.float32)


def where(mask: np.ndarray) -> Tuple[np.ndarray, ...]:
    """`np.nonzero`, which is many times slower on more than one axis."""
    flat = np.flatnonzero(mask)
    return np.unravel_index(flat, mask.shape) if len(flat) else (flat,) * mask.ndim


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def decode_anchors(maps: Sequence[np.ndarray], card: Dict[str, Any], floor: float) -> Detections:
    """For each anchor, the channels are x, y, width, height, objectness, then one for each class.

    With a single class the score is the objectness alone.
    """
    anchors, picks = np.array(card["anchors"], np.float32), []
    for index, raw in enumerate(maps):
        raw = raw.reshape((anchors.shape[1], -1, *raw.shape[1:]))
        anchor, row, column = where(raw[:, 4] >= floor)
        picks.append((raw[anchor, :, row, column], np.array([column, row, anchor, 0 * row + index]).T))
    logits, places = map(np.concatenate, zip(*picks))
    cells, level = sigmoid(logits), places[:, 3]
    centres = (cells[:, :2] * 2 - 0.5 + places[:, :2]) * np.array(card["strides"])[level, None]
    halves = 2 * cells[:, 2:4] ** 2 * anchors[level, places[:, 2]]
    scores = cells[:, 4] * cells[:, 5:].max(1) if cells.shape[1] > 6 else cells[:, 4]
    return Detections(np.concatenate([centres - halves, centres + halves], 1), scores, cells[:, 5:].argmax(1))


def decode_dfl(maps: Sequence[np.ndarray], card: Dict[str, Any], floor: float) -> Detections:
    """The channels are the bins of the left, top, right and bottom side, then one for each class.

    A side lies at its bins' softmax expectation, in strides, from the cell's centre (Li et al. 2020).
    """
    bins, picks = (len(maps[0]) - len(card["classes"])) // 4, []
    for raw, stride in zip(maps, card["strides"]):
        row, column = where(raw[4 * bins :].max(0) >= floor)
        picks.append((raw[:, row, column].T, np.array([column + 0.5, row + 0.5, 0 * row + stride]).T))
    cells, places = map(np.concatenate, zip(*picks))
    sides, logits = cells[:, : 4 * bins].reshape(-1, 4, bins), cells[:, 4 * bins :]
    weights = np.exp(sides - sides.max(2, keepdims=True))
    reach, centres = weights.dot(np.arange(bins)) / weights.sum(2), places[:, :2]
    boxes = np.concatenate([centres - reach[:, :2], centres + reach[:, 2:]], 1) * places[:, 2:]
    return Detections(boxes, sigmoid(logits.max(1)), logits.argmax(1))


HEADS = {"anchors": decode_anchors, "dfl": decode_dfl}


def decode(maps: Sequence[np.ndarray], card: Dict[str, Any], conf: float) -> Detections:
    """Turn one image's raw maps, each (channels, rows, columns), into boxes scoring `conf` or more."""
    floor = math.log(max(conf, 1e-9) / max(1 - conf, 1e-9))
    boxes, scores, labels = HEADS[card.get("head", "anchors")](maps, card, floor)
    keep = scores >= conf
    return Detections(boxes[keep].astype(np.float32), scores[keep], labels[keep])


def overlaps(first: np.ndarray, second: np.ndarray, kind: str) -> np.ndarray:
    """The (n, m) IoU of (n, 4) boxes with (m, 4).

    `diou` takes the squared distance between two centres, over the enclosing box's squared diagonal,
    off their IoU (Zheng et al. 2020), which spares ships that lie side by side.
    """
    ours, theirs = first.T.copy()[:, :, None], second.T.copy()[:, None]
    sizes, other_sizes = ours[2:] - ours[:2], theirs[2:] - theirs[:2]
    inner = np.minimum(ours[2:], theirs[2:]) - np.maximum(ours[:2], theirs[:2])
    shared = np.maximum(inner[0], 0) * np.maximum(inner[1], 0)
    iou = shared / (sizes[0] * sizes[1] + other_sizes[0] * other_sizes[1] - shared + 1e-9)
    if kind != "diou":
        return iou
    outer = (sizes + other_sizes - inner) ** 2
    apart = ((ours[:2] + sizes / 2) - (theirs[:2] + other_sizes / 2)) ** 2
    return iou - (apart[0] + apart[1]) / (outer[0] + outer[1] + 1e-9)


def nms(found: Detections, threshold: float, kind: str) -> Detections:
    """Greedy suppression within each class, best first, by `overlaps` of `kind`."""
    waiting = np.argsort(-found.scores, kind="mergesort")[:MAX_CANDIDATES]
    keep: List[int] = []
    # One matrix for a block of the best costs far fewer numpy calls than one row for each box.
    while len(waiting) and len(keep) < MAX_DETECTIONS:
        boxes, labels = found.boxes[waiting], found.labels[waiting]
        spared = overlaps(boxes[:NMS_BLOCK], boxes, kind) <= threshold
        spared |= labels[:NMS_BLOCK, None] != labels
        alive = np.ones(len(waiting), bool)
        for index in range(len(spared)):
            if alive[index]:
                keep.append(waiting[index])
                alive &= spared[index]
        waiting = waiting[NMS_BLOCK:][alive[NMS_BLOCK:]]
    kept = np.array(keep[:MAX_DETECTIONS], np.intp)
    return Detections(found.boxes[kept], found.scores[kept], found.labels[kept])


def vote(kept: Detections, found: Detections) -> Detections:
    """Move each kept box to the mean of the boxes that agree with it (Gidaris and Komodakis 2015)."""
    if len(found.scores) > MAX_CANDIDATES:
        best = np.argsort(-found.scores, kind="mergesort")[:MAX_CANDIDATES]
        found = Detections(*(part[best] for part in found))
    agree = (overlaps(kept.boxes, found.boxes, "iou") > VOTE_IOU) & (kept.labels[:, None] == found.labels)
    weights = (agree & (found.scores >= VOTE_SHARE * kept.scores[:, None])) * found.scores**2
    # The box's own small extra vote keeps one without area where it is.
    total = weights.dot(found.boxes) + 1e-12 * kept.boxes
    return kept._replace(boxes=total / (weights.sum(1, keepdims=True) + 1e-12))


def sharpen(scores: Any, power: float) -> Any:
    """Raise the scores' odds to `power`, which keeps their order."""
    return scores**power / (scores**power + (1 - scores) ** power)


def finish(
    maps: Sequence[np.ndarray],
    card: Dict[str, Any],
    factors: np.ndarray,
    shape: Sequence[int],
    conf: float,
    iou: float,
) -> Detections:
    """One image's raw maps as detections in the letterboxed image's own (height, width, ...) `shape`."""
    floor = sharpen(conf, 1 / card.get("sharpness", 1))
    voters = decode(maps, card, floor * VOTE_SHARE if card.get("voting") else floor)
    found = nms(Detections(*(part[voters.scores >= floor] for part in voters)), iou, card["nms"])
    if card.get("voting"):
        found = vote(found, voters)
    found = found._replace(scores=sharpen(found.scores, card.get("sharpness", 1)))
    boxes = np.minimum(np.maximum(found.boxes / factors, 0), np.array([shape[1], shape[0]] * 2, np.float32))
    # A box that lay wholly in the padding has nothing left.
    inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return Detections(boxes[inside], found.scores[inside], found.labels[inside])


def detect(network: Network, image: np.ndarray, card: Dict[str, Any], conf: float, iou: float) -> Detections:
    """The whole path for one (height, width, channels) uint8 image."""
    pixels, factors = letterbox(image, card["imgsz"])
    maps = network(to_input(pixels[None]))
    return finish([raw[0] for raw in maps], card, factors, image.shape, conf, iou)
