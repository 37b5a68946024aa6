"""The task of every detector. It is given training and validation images, and never sees the test split."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sarprune.card import ModelCard
from sarprune.data.samples import Sample
from sarprune.detectors import Detector
from sarprune.detectors.boxes import centres, iou
from sarprune.detectors.head import pick
from sarprune.runtime.geometry import CENTRED_GREY, tile_shape
from sarprune.runtime.processing import sharpen
from sarprune.training.anchorages import add_anchorages
from sarprune.training.augment import Augmentation, paint, plan_mosaics
from sarprune.training.device import to_device
from sarprune.training.metrics import average_precision, best_candidates, suppress, vote
from sarprune.training.sampling import Sampler
from sarprune.training.store import ImageStore, pad_targets
from sarprune.training.task import Batch, Task
from sarprune.training.tiles import tiles_of, validation_tiles

SIZE_FACTORS = (1.0, 0.85, 0.7)
MAX_VALIDATION_TILES = 1000
SLOT_STEP = 64
MIN_WINDOW = 192
ANCHORAGE_TILES = 200
REVIEWED_TILES = 400
MISTAKE_IOU = 0.05


def to_stride(side: float, card: ModelCard) -> int:
    return card.step * max(1, round(side / card.step))


class DetectionTask(Task):
    """`detector` lends its loss and decoding, which serve every network pruned from it."""

    def __init__(
        self,
        detector: Detector,
        train: list[Sample],
        val: list[Sample],
        *,
        batch: int,
        device: torch.device,
        augmentation: Augmentation | None = None,
        spill: Path | None = None,
    ) -> None:
        self.detector, self.card, self.batch, self.device = detector.to(device), detector.card, batch, device
        self.augmentation = augmentation or Augmentation()
        self.sizes = tuple(dict.fromkeys(to_stride(self.card.imgsz * x, self.card) for x in SIZE_FACTORS))
        self.capturable, self.padding = detector.capturable, CENTRED_GREY * (self.card.letterbox == "centred")
        # Mosaics swap axes, so training tiles are square whatever the input's shape.
        square = replace(self.card, aspect=1.0, letterbox="corner")
        tiles = [tile for sample in train for tile in tiles_of(sample, tile_shape(vars(square)))]
        self.tiles, spare = len(tiles), min(ANCHORAGE_TILES, len(tiles)) * bool(self.augmentation.anchorages)
        self.store = ImageStore(tiles, square, device, spill, spare, self.padding)
        add_anchorages(self.store, self.tiles)
        self.sampler = Sampler(self.store, self.tiles, self.augmentation)
        boxes = np.concatenate(self.store.targets[: self.tiles])[:, 1:]
        long_ship = np.percentile((boxes[:, 2:] - boxes[:, :2]).max(1), 95)
        equal_area = np.prod(self.card.input_shape) ** 0.5
        wanted = max(MIN_WINDOW, self.augmentation.window * long_ship)
        self.window = to_stride(min(equal_area, wanted), self.card)
        """The side of a training input, in pixels at the model's own `imgsz`."""
        self.val = validation_tiles(val, tile_shape(vars(self.card)), MAX_VALIDATION_TILES)
        self.held_val: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def example(self, imgsz: int) -> Tensor:
        shape = replace(self.card, imgsz=imgsz).input_shape
        return torch.rand(1, self.card.channels, *shape, generator=torch.Generator().manual_seed(0))

    def draw(self, seed: int, progress: float = 0.0) -> Batch:
        rng = np.random.default_rng(seed)
        indices, aims = self.sampler(4 * self.batch, rng)
        view = self.window / self.card.imgsz
        windows, targets = plan_mosaics(self.store, indices, aims, view, self.augmentation, rng, progress)
        # On a GPU, each new shape costs another graph.
        padded = pad_targets(targets, SLOT_STEP if self.device.type == "cuda" else 1)
        return self.store.take(indices), to_device(windows, self.device), to_device(padded, self.device)

    def prepare(self, batch: Batch, imgsz: int) -> tuple[Tensor, Tensor]:
        (images, windows, targets), side = batch, to_stride(self.window * imgsz / self.card.imgsz, self.card)
        inputs = paint(images, windows, side, self.padding)
        return inputs, torch.cat([targets[..., :1], targets[..., 1:] * side], -1)

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        return self.detector.loss(outputs, targets)

    def distill(self, outputs: list[Tensor], teacher_outputs: list[Tensor]) -> Tensor:
        return self.detector.distill(outputs, teacher_outputs)

    def find_mistakes(self, model: nn.Module, imgsz: int, seed: int) -> Tensor:
        """The `mistakes` of a `Sampler`, from a random share of the training tiles."""
        mistakes = torch.zeros(self.tiles, 3)
        reviewed = np.random.default_rng(seed).permutation(self.tiles)[:REVIEWED_TILES]
        for indices in np.split(reviewed, range(self.batch, len(reviewed), self.batch)):
            images = F.interpolate(self.store.take(indices) / 255, imgsz, mode="bilinear")
            found = best_candidates(*self.detector.decode(model(images)), 20)
            boxes = found[..., 1:5] / imgsz
            ships = to_device(pad_targets([self.store.targets[index] for index in indices]), self.device)
            astray = iou(boxes[:, :, None] * self.card.imgsz, ships[:, None, :, 1:]).amax(-1) < MISTAKE_IOU
            score, worst = (sharpen(found[..., 5], self.card.sharpness) * astray).max(1, keepdim=True)
            mistakes[indices] = torch.cat([score, centres(pick(boxes, worst))[:, 0]], 1).nan_to_num(0).cpu()
        return mistakes

    def focused_on(self, mistakes: Tensor) -> Self:
        focused = copy.copy(self)
        focused.sampler = Sampler(self.store, self.tiles, self.augmentation, mistakes.cpu().double().numpy())
        return focused

    def validation(self, imgsz: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tiles' pixels, padded targets and cores."""
        if imgsz not in self.held_val:
            store = ImageStore(self.val, replace(self.card, imgsz=imgsz), self.device)
            labels = (to_device(array, self.device) for array in (pad_targets(store.targets), store.cores))
            self.held_val[imgsz] = store.take(np.arange(len(store))), next(labels), next(labels)
        return self.held_val[imgsz]

    def score(self, model: nn.Module, imgsz: int) -> Tensor:
        """Validation AP over IoU 0.5 to 0.95. Where tiles overlap, each answers for its own core."""
        images, targets, cores = self.validation(imgsz)
        detections = targets.shape[1] + 8
        chunks = images.split(self.batch * (5 if self.device.type == "cuda" else 1))
        outputs = (self.detector.decode(model(chunk / 255)) for chunk in chunks)
        candidates = torch.cat([best_candidates(*output, detections) for output in outputs])
        found = suppress(candidates, detections, self.card.nms, self.card.iou)
        found = vote(found, candidates) if self.card.voting else found
        middles = centres(found[..., 1:5])
        own = ((middles >= cores[:, None, :2]) & (middles < cores[:, None, 2:])).all(-1, keepdim=True)
        return average_precision(
            torch.cat([found[..., :5], found[..., 5:] * own], -1), targets, len(self.card.classes)
        )
