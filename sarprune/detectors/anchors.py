"""Anchor boxes by k-means on 1 - IoU, as in YOLO9000."""

import numpy as np

LEVELS = PER_LEVEL = 3


def fit_anchors(sizes: np.ndarray) -> list[list[list[float]]]:
    """Cluster (n, 2) widths and heights into (level, anchor, 2), smallest first."""
    sizes = np.maximum(sizes[np.argsort(sizes.prod(1), kind="stable")], 2.0)
    count = LEVELS * PER_LEVEL
    anchors = sizes[((np.arange(count) + 0.5) / count * len(sizes)).astype(int)]
    for _ in range(50):
        shared = np.minimum(sizes[:, None], anchors).prod(2)
        nearest = (shared / (sizes.prod(1)[:, None] + anchors.prod(1) - shared)).argmax(1)
        for cluster in np.unique(nearest):
            anchors[cluster] = np.exp(np.log(sizes[nearest == cluster]).mean(0))
    anchors = anchors[np.argsort(anchors.prod(1))].astype(float)
    return anchors.round(1).reshape(LEVELS, PER_LEVEL, 2).tolist()
