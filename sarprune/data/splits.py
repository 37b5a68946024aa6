"""Splitting images so that neither a picture nor a scene sits on both sides."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from sarprune.data.images import Image, open_image
from sarprune.data.samples import Dataset, Sample
from sarprune.runtime.errors import SarpruneError

AUGMENTED_COPY = re.compile(r"_[A-Za-z]+\.rf\.[0-9a-f]+$")
"""The ending that Roboflow gives each variant of an image."""
TILE = re.compile(r"(__\d+_\d+|__[\d.]+__\d+___\d+|(?<=P\d{4})(_\d+){4})+$")
"""The ending of a tile cut by `data build`, by DOTA's devkit, or for HRSID."""


def scene_of(image: Path) -> str | None:
    """The scene that a file's name says it was cut or derived from."""
    scene = TILE.sub("", AUGMENTED_COPY.sub("", image.stem))
    return scene if scene != image.stem else None


def fingerprint(image: Image) -> bytes:
    """Equal for pixel-identical images, whatever their names and file formats."""
    digest = hashlib.sha1(f"{image.width}x{image.height}".encode(), usedforsecurity=False)
    for strip in image.strips():
        digest.update(np.ascontiguousarray(image.read(strip)).data)
    return digest.digest()


def fingerprints(samples: Sequence[Sample]) -> dict[Path, bytes]:
    def of(path: Path) -> bytes:
        with open_image(path) as image:
            return fingerprint(image)

    paths = list(dict.fromkeys(sample.image for sample in samples))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(paths, pool.map(of, paths), strict=True))


def related(samples: Sequence[Sample], keys: Callable[[Sample], Iterable[Hashable]]) -> list[list[Sample]]:
    """Group the samples that share a key other than None, directly or through others."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(item: Hashable) -> Hashable:
        while (above := leaders.setdefault(item, item)) != item:
            leaders[item] = item = leaders[above]
        return item

    for sample in samples:
        for key in filter(None, keys(sample)):
            leaders[leader(sample)] = leader(key)
    groups = defaultdict(list)
    for sample in samples:
        groups[leader(sample)].append(sample)
    return list(groups.values())


def hold_out(sizes: Sequence[int], wanted: float, seed: int) -> list[int]:
    """Draw whole groups until their sizes add up to about `wanted`, and return their indices."""
    chosen, total = [], 0
    for index in np.random.default_rng(seed).permutation(len(sizes)).tolist():
        if total < wanted and total + sizes[index] <= max(1.1 * wanted, wanted + 1):
            chosen.append(index)
            total += sizes[index]
    if total < wanted / 2:
        rest = sorted(set(range(len(sizes))) - set(chosen), key=sizes.__getitem__)
        chosen += rest[:1] if len(rest) > 1 else []
    return chosen


def with_validation(dataset: Dataset, seed: int = 0, share: float = 0.15) -> Dataset:
    """Return the dataset with a `val` split that shares no picture with `train` or `test`.

    Its own `val` is kept, less such pictures. If that leaves under half of it, or there is none, `share`
    of `train` moves to `val`, with the copies of a picture and the tiles of a scene together.
    `test` is left as it is, and stays absent if the dataset has none.
    """
    train, own, test = dataset.split("train"), dataset.splits.get("val", []), dataset.splits.get("test", [])
    keys = fingerprints([*train, *own, *test])
    tested = {keys[sample.image] for sample in test}
    seen = tested | {keys[sample.image] for sample in train}
    val = [sample for sample in own if keys[sample.image] not in seen]
    if 2 * len(val) <= len(own):
        free = [sample for sample in train if keys[sample.image] not in tested]
        groups = related(free, lambda sample: (keys[sample.image], scene_of(sample.image)))
        if len(groups) == 1:  # One scene cannot be divided by scene.
            groups = related(free, lambda sample: [keys[sample.image]])
        drawn = hold_out(list(map(len, groups)), share * len(train), seed)
        chosen = {sample for index in drawn for sample in groups[index]}
        train, val = [s for s in train if s not in chosen], val + [s for s in train if s in chosen]
    if not train or not val:
        raise SarpruneError(f"{dataset.root} has too few distinct images to train and validate. Add more.")
    return replace(dataset, splits={**dataset.splits, "train": train, "val": val}, validated=True)
