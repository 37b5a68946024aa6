"""Reading labelled datasets."""

from pathlib import Path

import numpy as np

from sarprune.data.samples import Dataset, Sample
from sarprune.runtime.errors import SarpruneError


def load_dataset(path: Path) -> Dataset:
    from xml.etree import ElementTree

    path = Path(path)
    samples = {}
    for file in sorted(path.glob("Annotations/*.xml")):
        shapes = ElementTree.parse(file).findall("object/bndbox")
        boxes = [[float(s.findtext(k, "")) for k in ("xmin", "ymin", "xmax", "ymax")] for s in shapes]
        image = path / "JPEGImages" / f"{file.stem}.jpg"
        samples[file.stem] = Sample(
            image, np.array(boxes, np.float32).reshape(-1, 4), np.zeros(len(boxes), np.int64)
        )
    if not samples:
        raise SarpruneError(f"{path} holds no labelled images. Give the folder of a VOC dataset.")
    lists = sorted(path.glob("ImageSets/Main/*.txt"))
    splits = {file.stem: [samples[name] for name in file.read_text().split()] for file in lists}
    return Dataset(
        path, ["ship"], splits or {"train": list(samples.values())}, (path / "simulated.json").exists()
    )
