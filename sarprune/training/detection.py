"""The task of every detector. It is given training and validation images, and never sees the test split."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sarprune.data.samples import Sample
from sarprune.detectors import Detector
from sarprune.training.augment import Augmentation, paint, plan_mosaics
from sarprune.training.device import to_device
from sarprune.training.metrics import average_precision, best_candidates, suppress, vote
from sarprune.training.store import ImageStore, pad_targets
from sarprune.training.task import Batch, Task

SIZE_FACTORS = (1.0, 0.85, 0.7)
MAX_VALIDATION_IMAGES = 1000
SLOT_STEP = 64


class DetectionTask(Task):
    """`detector` lends its loss and decoding, which serve every network pruned from it."""

    capturable = True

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
        self.sizes = tuple(
            dict.fromkeys(32 * round(self.card.imgsz * factor / 32) for factor in SIZE_FACTORS)
        )
        self.store = ImageStore(train, self.card, self.card.imgsz, device, spill)
        self.val = val[:: -(-len(val) // MAX_VALIDATION_IMAGES)]
        self.held_val: dict[int, tuple[Tensor, Tensor]] = {}

    def example(self, imgsz: int) -> Tensor:
        return torch.rand(1, self.card.channels, imgsz, imgsz, generator=torch.Generator().manual_seed(0))

    def draw(self, seed: int, progress: float = 0.0) -> Batch:
        rng = np.random.default_rng(seed)
        indices, windows, targets = plan_mosaics(self.store, self.batch, self.augmentation, rng, progress)
        slots = max(1, *map(len, targets))
        if self.device.type == "cuda":
            # Each new shape costs another graph.
            slots = -(-slots // SLOT_STEP) * SLOT_STEP
        padded = pad_targets(targets, slots)
        return self.store.take(indices), to_device(windows, self.device), to_device(padded, self.device)

    def prepare(self, batch: Batch, imgsz: int) -> tuple[Tensor, Tensor]:
        images, windows, targets = batch
        return paint(images, windows, imgsz), torch.cat([targets[..., :1], targets[..., 1:] * imgsz], -1)

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        return self.detector.loss(outputs, targets)

    def distill(self, outputs: list[Tensor], teacher_outputs: list[Tensor]) -> Tensor:
        return self.detector.distill(outputs, teacher_outputs)

    def validation(self, imgsz: int) -> tuple[Tensor, Tensor]:
        if imgsz not in self.held_val:
            store = ImageStore(self.val, self.card, imgsz, self.device)
            targets = pad_targets(store.targets, max(1, *map(len, store.targets)))
            self.held_val[imgsz] = store.take(np.arange(len(store))), to_device(targets, self.device)
        return self.held_val[imgsz]

    def score(self, model: nn.Module, imgsz: int) -> Tensor:
        """Validation AP over IoU 0.5 to 0.95."""
        images, targets = self.validation(imgsz)
        detections = min(100, targets.shape[1] + 8)
        chunks = images.split(self.batch * (5 if self.device.type == "cuda" else 1))
        outputs = (self.detector.decode(model(chunk / 255)) for chunk in chunks)
        candidates = torch.cat([best_candidates(*output, detections) for output in outputs])
        found = suppress(candidates, detections, self.card.nms)
        found = vote(found, candidates) if self.card.voting else found
        return average_precision(found, targets, len(self.card.classes))
