"""Validation images, chosen so that no picture sits on both sides of a split."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from sarprune.data.images import read_image
from sarprune.data.samples import Dataset, Sample
from sarprune.runtime.errors import SarpruneError


def fingerprint(pixels: np.ndarray) -> bytes:
    """Equal for pixel-identical images, whatever their names and file formats."""
    digest = hashlib.sha1(repr(pixels.shape).encode(), usedforsecurity=False)
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()


def fingerprints(samples: Sequence[Sample]) -> dict[Path, bytes]:
    paths = list(dict.fromkeys(sample.image for sample in samples))
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(lambda path: fingerprint(read_image(path)), paths), strict=True))


def with_validation(dataset: Dataset, seed: int = 0, share: float = 0.15) -> Dataset:
    """Return the dataset with a `val` split that shares no picture with `test`.

    A dataset's own `val` is kept, less any image that is also in `test`. Without one, `share` of
    `train` moves to `val`, copies of one picture together.
    """
    train, val, test = dataset.split("train"), dataset.splits.get("val"), dataset.splits.get("test", [])
    keys = fingerprints([*(val or train), *test])
    tested = {keys[sample.image] for sample in test}
    if val:
        val = [sample for sample in val if keys[sample.image] not in tested]
    else:
        groups = defaultdict(list)
        for sample in train:
            if keys[sample.image] not in tested:
                groups[keys[sample.image]].append(sample)
        candidates = list(groups.values())
        chosen: set[Sample] = set()
        for index in np.random.default_rng(seed).permutation(len(candidates)):
            if len(chosen) < share * len(train):
                chosen.update(candidates[index])
        train, val = [s for s in train if s not in chosen], [s for s in train if s in chosen]
    if not train or not val:
        raise SarpruneError(f"{dataset.root} has too few distinct images to train and validate. Add more.")
    return replace(dataset, splits={**dataset.splits, "train": train, "val": val})
