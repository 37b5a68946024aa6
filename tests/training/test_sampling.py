"""Tiles, and what training draws from them."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from sarprune.data.samples import Sample
from sarprune.training import store
from sarprune.training.augment import Augmentation, paint_by_sampling, paint_by_warping
from sarprune.training.detection import DetectionTask
from sarprune.training.tiles import tiles_of

CPU = torch.device("cpu")
PLAIN = Augmentation(gain=1, anchorages=0)


def picture(path, width, height, boxes, **fields):
    """White boxes on a dark sea."""
    pixels, boxes = np.full((height, width), 10, np.uint8), np.array(boxes, np.float32).reshape(-1, 4)
    for left, top, right, bottom in [
        *boxes.astype(int),
        *fields.get("ignored", np.zeros((0, 4))).astype(int),
    ]:
        pixels[top:bottom, left:right] = 255
    cv2.imwrite(str(path), pixels)
    return Sample(path, boxes, np.zeros(len(boxes), np.int64), (width, height), **fields)


@pytest.fixture
def scene(tmp_path):
    corners = np.stack(np.mgrid[10:500:70, 10:400:90], -1).reshape(-1, 2)
    return picture(tmp_path / "scene.png", 530, 420, np.hstack([corners, np.add(corners, [24, 12])]))


def task_of(detector, samples, augmentation=PLAIN, **card):
    detector.card = replace(detector.card, **card)
    return DetectionTask(detector, samples, samples, batch=16, device=CPU, augmentation=augmentation)


def agreement(task, progress=0.0):
    """The shares of the labelled pixels that are bright, and of the bright ones that are labelled."""
    images, targets = task.prepare(task.draw(0, progress), 4 * task.sizes[0])
    bright = images[:, 0] > 0.5
    labelled = torch.zeros_like(bright)
    for mask, boxes in zip(labelled, targets, strict=True):
        for x1, y1, x2, y2 in boxes[boxes[:, 0] >= 0, 1:].round().int().tolist():
            mask[y1:y2, x1:x2] = True
    return (bright & labelled).sum() / labelled.sum(), (bright & labelled).sum() / bright.sum()


@pytest.mark.parametrize("progress", [0.0, 0.6])
@pytest.mark.parametrize("anchorages", [0, 1])
def test_boxes_follow_their_ships_through_tiles_mosaics_and_pasting(
    new_detector, scene, progress, anchorages
):
    settings = replace(PLAIN, mosaics_until=0.5, anchorages=anchorages, background=0)
    task = task_of(new_detector(imgsz=256), [scene], settings, chip_size=256)
    precision, recall = agreement(task, progress)
    assert precision > 0.9 and recall > 0.85
    counts = list(map(len, task.store.targets))
    assert not anchorages or np.mean(counts[task.tiles :]) > 1.5 * np.mean(counts[: task.tiles])


@pytest.mark.parametrize("progress, padding", [(0.0, 0), (0.9, 114)])
def test_a_cpu_and_a_gpu_paint_the_same_mosaics(new_detector, scene, progress, padding):
    task = task_of(new_detector(imgsz=256), [scene], Augmentation(mosaics_until=0.5), chip_size=256)
    images, windows, _ = task.draw(0, progress)
    colours = torch.cat([images, 255 - images, images // 2], 1)
    warped, sampled = (
        paint(colours, windows, 160, padding) for paint in (paint_by_warping, paint_by_sampling)
    )
    assert sampled.std() > 0.2
    # They differ by rounding, and in how a tile's first and last rows blend into the padding.
    assert ((warped - sampled).abs() > 6 / 255).float().mean() < 0.005


def test_a_scenes_ships_keep_the_working_scale(new_detector, scene):
    task = task_of(new_detector(), [scene], chip_size=128)
    boxes = np.concatenate(task.store.targets)[:, 1:]
    np.testing.assert_allclose(np.median(boxes[:, 2:] - boxes[:, :2], 0), [12, 6])


def test_validation_counts_each_ship_of_a_scene_once(new_detector, scene):
    tiles = tiles_of(scene, (96, 128), each_ship_once=True)
    assert sorted(np.concatenate([tile.ships for tile in tiles])) == list(range(len(scene.boxes)))

    def exact(images):
        boxes, scores = torch.zeros(len(images), 40, 4), torch.zeros(len(images), 40, 1)
        for index, image in enumerate((images[:, 0] > 0.5).byte().numpy()):
            for row, (x, y, width, height, _) in enumerate(
                cv2.connectedComponentsWithStats(image)[2][1:].tolist()
            ):
                boxes[index, row], scores[index, row] = torch.tensor([x, y, x + width, y + height]), 0.9
        return boxes, scores

    task = task_of(new_detector(imgsz=128), [scene], aspect=0.75)
    task.detector.decode = exact
    assert task.example(128).shape == (1, 1, 96, 128)
    assert task.score(lambda images: images, 128) > 0.99


def test_empty_sea_gets_its_share_and_no_more(new_detector, tmp_path):
    ships = [picture(tmp_path / f"ship{n}.png", 64, 64, [[20, 20, 40, 30]]) for n in range(2)]
    sea = [picture(tmp_path / "sea.png", 64, 64, []) for _ in range(200)]
    task = task_of(new_detector(), ships + sea)
    indices, _ = task.sampler(4000, np.random.default_rng(0))
    assert (indices >= 2).mean() == pytest.approx(PLAIN.background, abs=0.02)
    assert len(task.val) < 40


def test_background_that_fools_the_model_is_preferred(new_detector, tmp_path):
    samples = [picture(tmp_path / "ship.png", 64, 64, [[20, 20, 40, 30]])]
    samples += [picture(tmp_path / "sea.png", 64, 64, []) for _ in range(10)]
    rock = picture(tmp_path / "rock.png", 64, 64, [[44, 12, 52, 20]])
    samples.append(replace(samples[-1], image=rock.image))

    def brightest(images):
        scores, places = images.flatten(1).max(1)
        corners = torch.stack([places % 64, places // 64], 1).float()
        return torch.cat([corners, corners + 8], 1)[:, None], (scores > 0.5).float()[:, None, None]

    task = task_of(new_detector(), samples)
    task.detector.decode = brightest
    mistakes = task.find_mistakes(lambda images: images, 64, 0)
    assert mistakes[:, 0].tolist() == [0] * 11 + [1] and mistakes[11, 1:].tolist() == [0.75, 0.25]
    before, after = (
        each.sampler(4000, np.random.default_rng(0)) for each in (task, task.focused_on(mistakes))
    )
    assert (after[0] == 11).sum() > 4 * (before[0] == 11).sum()
    assert (after[1][after[0] == 11] == (0.75, 0.25)).all()


def test_an_ignored_region_is_neither_ship_nor_background(new_detector, tmp_path):
    sample = picture(
        tmp_path / "a.png", 64, 64, [[10, 10, 30, 20]], ignored=np.array([[20, 5, 60, 60]], np.float32)
    )
    pixels = task_of(new_detector(), [sample]).store.pixels[0, 0]
    assert (pixels[10:20, 10:30] == 255).all() and (pixels == 255).sum() == 200


def test_streamed_tiles_give_the_batches_of_held_ones(new_detector, task_for, monkeypatch, device):
    held = task_for(new_detector(), device)
    monkeypatch.setattr(store, "MAX_HELD_BYTES", 1000)
    streamed = task_for(new_detector(), device)
    assert streamed.store.pixels.numel() == 0
    torch.testing.assert_close(streamed.draw(3), held.draw(3))
