"""Matching a dataset's classes to a trained model's."""

from dataclasses import replace

import numpy as np

from sarprune.data.samples import Dataset
from sarprune.runtime.errors import SarpruneError


def with_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """The dataset with its labels numbered as in `classes`. One class matches one class, whatever its name."""
    known = [name.casefold() for name in classes]
    if len(classes) == len(dataset.classes) == 1:
        return dataset
    if unknown := [name for name in dataset.classes if name.casefold() not in known]:
        raise SarpruneError(
            f"{dataset.root} has the classes {unknown}, and the model knows only {classes}. Use the data that "
            "the model was trained on, or rename the classes."
        )
    order = np.array([known.index(name.casefold()) for name in dataset.classes])
    splits = {name: [replace(s, labels=order[s.labels]) for s in samples] for name, samples in dataset.splits.items()}
    return replace(dataset, classes=classes, splits=splits)
