import numpy as np
import pytest

from sarprune.data.simulate import simulate, simulate_scene
from sarprune.runtime.errors import SarpruneError


def test_scenes_follow_the_seed_and_nothing_is_overwritten(tmp_path):
    def files(name, seed):
        dataset = simulate(tmp_path / name, train=4, test=2, size=64, seed=seed)
        assert dataset.simulated and [len(dataset.split(split)) for split in ("train", "test")] == [4, 2]
        return [sample.image.read_bytes() for sample in dataset.split("all")]

    assert files("a", 0) == files("b", 0) == files("a", 0)
    assert len({*files("a", 0), *files("c", 1)}) == 12
    with pytest.raises(SarpruneError, match="not empty"):
        files("a", 1)


def test_boxes_are_tight_and_some_scenes_are_empty():
    scenes = [simulate_scene(np.random.default_rng(seed), 160) for seed in range(60)]
    assert 2 <= sum(not len(boxes) for _, boxes in scenes) <= 15
    tight = []
    for pixels, boxes in scenes:
        assert ((boxes >= 0) & (boxes <= 160)).all()
        for left, top, right, bottom in boxes.astype(int):
            ship = pixels[top:bottom, left:right] > 2.5 * np.percentile(pixels, 25)
            tight.append(all(edge.any() for edge in (ship[0], ship[-1], ship[:, 0], ship[:, -1])))
    assert np.mean(tight) > 0.9
