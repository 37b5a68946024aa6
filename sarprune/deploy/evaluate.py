"""COCO metrics for a model on a dataset, in the images' own pixels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sarprune.data.images import read_image
from sarprune.data.samples import Dataset, Sample
from sarprune.runtime.processing import Detections

if TYPE_CHECKING:
    from sarprune.deploy.predictor import Predictor

AP_CONF = 0.001
"""AP ranks every detection, so nearly all are kept."""
OPERATING_CONF = 0.25
NMS_IOU = 0.45


def _coco_rows(boxes: np.ndarray, labels: np.ndarray, image: int) -> list[dict[str, Any]]:
    return [
        {
            "image_id": image,
            "category_id": label + 1,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
        }
        for (x1, y1, x2, y2), label in zip(boxes.tolist(), labels.tolist(), strict=True)
    ]


def _hits(found: Detections, sample: Sample) -> int:
    """Detections that claim a ship of their class at IoU 0.5, best score first, as COCO matches them."""
    order = np.argsort(-found.scores, kind="stable")
    a, b = found.boxes[order, None], sample.boxes[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    overlaps = shared / (union + 1e-9) * (found.labels[order, None] == sample.labels)
    free = np.ones(len(sample.boxes), bool)
    for row in overlaps:
        if (row * free).max(initial=0) >= 0.5:
            free[(row * free).argmax()] = False
    return int((~free).sum())


def _mean(precision: np.ndarray) -> float | None:
    """COCO marks a size or class that has no ships with -1."""
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else None


def score_detections(
    found: Sequence[Detections], samples: Sequence[Sample], classes: Sequence[str]
) -> dict[str, Any]:
    """AP over all detections; precision and recall at confidence 0.25 and IoU 0.5."""
    from faster_coco_eval import COCO, COCOeval_faster

    truths, guesses, hits, claims = [], [], 0, 0
    for image, (detections, sample) in enumerate(zip(found, samples, strict=True), 1):
        truths += _coco_rows(sample.boxes, sample.labels, image)
        rows = _coco_rows(detections.boxes, detections.labels, image)
        guesses += [
            row | {"score": score} for row, score in zip(rows, detections.scores.tolist(), strict=True)
        ]
        confident = Detections(*(part[detections.scores >= OPERATING_CONF] for part in detections))
        hits, claims = hits + _hits(confident, sample), claims + len(confident.scores)
    shared = {
        "images": [{"id": image + 1} for image in range(len(samples))],
        "categories": [{"id": label + 1, "name": name} for label, name in enumerate(classes)],
    }
    truth, guess = (
        COCO(shared | {"annotations": [row | {"id": n, "iscrowd": 0} for n, row in enumerate(rows, 1)]})
        for rows in (truths, guesses)
    )
    scorer = COCOeval_faster(truth, guess, "bbox", print_function=lambda *_: None)
    scorer.params.maxDets = [100]
    scorer.evaluate()
    scorer.accumulate()
    precision = scorer.eval["precision"][..., -1]  # (IoU threshold, recall, class, size)
    return {
        "ap50": _mean(precision[0, ..., 0]) or 0.0,
        "ap": _mean(precision[..., 0]) or 0.0,
        "ap75": _mean(precision[5, ..., 0]) or 0.0,
        **{f"ap_{size}": _mean(precision[..., n]) for n, size in enumerate(("small", "medium", "large"), 1)},
        "precision": hits / max(claims, 1),
        "recall": hits / max(len(truths), 1),
        "images": len(samples),
        "boxes": len(truths),
    }


def evaluate(predictor: "Predictor", dataset: Dataset, split: str = "test") -> dict[str, Any]:
    card, samples = predictor.card, dataset.split(split)
    found = []
    for start in range(0, len(samples), 16):
        images = [read_image(s.image, card.channels, card.scaling) for s in samples[start : start + 16]]
        found += predictor(images, conf=AP_CONF, iou=NMS_IOU)
    return score_detections(found, samples, dataset.classes) | {"split": split, "simulated": card.simulated}
