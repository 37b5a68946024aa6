from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sarprune.data.samples import Dataset, Sample
from sarprune.data.splits import scene_of, with_validation
from sarprune.runtime.errors import SarpruneError
from tests.data.datasets import picture, stems


def samples(folder, seeds):
    """An image for each name. Equal seeds give equal pixels."""
    nothing = np.zeros((0, 4)), np.zeros(0, int)
    return [Sample(picture(folder / f"{name}.png", seed, (8, 8)), *nothing) for name, seed in seeds.items()]


def test_copies_stay_together_and_test_pictures_stay_out_of_val(tmp_path):
    train = samples(tmp_path, {f"{n}{copy}": n for n in range(20) for copy in "ab"})
    dataset = Dataset(
        tmp_path, [], {"train": train, "test": samples(tmp_path, {f"t{n}": n for n in range(10)})}
    )
    drawn = [stems(with_validation(dataset, seed)) for seed in (0, 0, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    for split in drawn:
        pictures = {int(name[:-1]) for name in split["val"]}
        assert len(split["val"]) == 6 and len(pictures) == 3 and min(pictures) >= 10
        assert sorted(split["train"] + split["val"]) == stems(dataset)["train"]
        assert split["test"] == stems(dataset)["test"]


def test_tiles_of_a_scene_stay_together(tmp_path):
    train = samples(tmp_path, {f"s{n // 3}__{n}_0": n for n in range(60)})
    split = with_validation(Dataset(tmp_path, [], {"train": train})).splits
    scenes = {name: {scene_of(sample.image) for sample in part} for name, part in split.items()}
    assert len(scenes["val"]) == 3 and not scenes["val"] & scenes["train"] and "test" not in split


def test_a_datasets_own_val_is_kept_unless_it_is_test_or_train(tmp_path):
    train, val = samples(tmp_path, {n: n for n in range(10)}), samples(tmp_path, {"x": 20, "y": 21, "z": 0})
    dataset = Dataset(tmp_path, [], {"train": train, "val": val})
    assert with_validation(dataset).splits == {"train": train, "val": val[:2]}
    for splits in ({"train": train, "val": val, "test": val}, {"train": train, "val": train}):
        carved = with_validation(replace(dataset, splits=splits)).splits
        assert len(carved["val"]) == 2 and set(carved["val"]) == set(train) - set(carved["train"])


def test_one_picture_is_too_few(tmp_path):
    with pytest.raises(SarpruneError, match="too few distinct"):
        with_validation(Dataset(tmp_path, [], {"train": samples(tmp_path, {"a": 0, "b": 0})}))


@pytest.mark.parametrize(
    ("name", "scene"),
    [
        ("P0001_0_800_600_1400.jpg", "P0001"),
        ("P0001_0_800_600_1400_jpg.rf.6d57a7.jpg", "P0001"),
        ("harbour__1024__0___824.png", "harbour"),
        ("harbour__0_640.png", "harbour"),
        ("2024_01_02_10_30.png", None),
    ],
)
def test_scene_names(name, scene):
    assert scene_of(Path(name)) == scene
