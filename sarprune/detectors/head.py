"""The anchor head that both built-in detectors end in: decoding, assignment and losses.

Offsets and sizes are bounded by sigmoids, and a ship trains three cells for each anchor that fits it,
where YOLOv3 uses exponentials and one cell. Both changes make short training from scratch converge.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sarprune.card import ModelCard
from sarprune.detectors.base import Detector
from sarprune.detectors.boxes import BOX_MEASURES, area, centres, ciou, sizes
from sarprune.validation import Amount
from sarprune.weights.parts import is_absent

MAX_ANCHOR_RATIO = 4.0
DISTILLED_CELLS = 128
OBJECTNESS_PRIOR_LOGIT = -6.0


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    box_loss: Literal["ciou", "siou"] = "ciou"
    box_weight: Amount = 4.0
    """Weight of the box loss, against 1 for objectness and for classes."""
    focal: bool = True
    """Focal loss, or plain cross-entropy, for objectness and classes."""
    focal_gamma: Amount = 2.0
    nms: Literal["diou", "iou"] = "diou"
    voting: bool = True
    """Box voting after NMS."""


def focal_loss(logits: Tensor, targets: Tensor, gamma: float) -> Tensor:
    """Cross-entropy times |target - p| ** gamma, element by element.

    For targets of 0 and 1 this is the focal loss of Lin et al. 2017 with equal class weights. The form
    (Li et al. 2020) also covers the IoU targets that objectness has here.
    """
    # Kernels are several times slower on one field of many.
    logits = logits.contiguous()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * (targets - logits.sigmoid()).abs().pow(gamma) if gamma else entropy


def corners(logits: Tensor, cells: Tensor, strides: Tensor, anchors: Tensor) -> Tensor:
    """Boxes from (..., 4) logits, their (..., 2) cells and anchors, and their (..., 1) strides."""
    offsets, scales = logits.sigmoid().split(2, -1)
    middle, half = (offsets * 2 - 0.5 + cells) * strides, 2 * scales.square() * anchors
    return torch.cat([middle - half, middle + half], -1)


class AnchorDetector(Detector):
    anchors: Tensor
    strides: Tensor

    def __init__(self, card: ModelCard, config: HeadConfig) -> None:
        super().__init__(card)
        self.box_measure, self.box_weight = BOX_MEASURES[config.box_loss], config.box_weight
        self.gamma = config.focal_gamma if config.focal else 0.0
        self.per_cell, self.fields = len(card.anchors[0]), 5 + len(card.classes)
        self.register_buffer("anchors", torch.tensor(card.anchors).float(), persistent=False)
        self.register_buffer("strides", torch.tensor(card.strides).float(), persistent=False)

    @classmethod
    def card_fields(cls, config: HeadConfig) -> dict[str, Any]:
        return {
            "nms": config.nms,
            "voting": config.voting,
            "sharpness": 1 + config.focal_gamma * config.focal,
        }

    def prediction_layer(self, width: int) -> nn.Conv2d:
        layer = nn.Conv2d(width, self.per_cell * self.fields, 1)
        assert layer.bias is not None
        nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(layer.bias)
        layer.bias.data[4 :: self.fields] = OBJECTNESS_PRIOR_LOGIT
        layer.gives_predictions = True  # type: ignore[assignment]
        return layer

    @torch.no_grad()
    def with_classes(self, classes: list[str]) -> Self:
        """Boxes, objectness and the classes that it already has keep their weights."""
        other = copy.deepcopy(self)
        other.card, other.fields = replace(self.card, classes=classes), 5 + len(classes)
        # A lone class's channel is never trained.
        known = [name.lower() for name in self.card.classes] if len(self.card.classes) > 1 else []
        shared = {
            5 + new: 5 + known.index(name.lower())
            for new, name in enumerate(classes)
            if name.lower() in known
        }
        kept = {field: field for field in range(5)} | shared
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d) and getattr(layer, "gives_predictions", False):
                fresh = other.prediction_layer(layer.in_channels)
                for new, old in zip(fresh.parameters(), layer.parameters(), strict=True):
                    by_field = new.unflatten(0, (self.per_cell, -1))
                    by_field[:, list(kept)] = old.unflatten(0, (self.per_cell, -1))[:, list(kept.values())]
                other.set_submodule(name, fresh)
        return other

    def levels(self, count: int) -> tuple[Tensor, Tensor]:
        """The strides and anchors of the `count` finest heads. They share out the sizes of all the heads."""
        if count == len(self.strides):
            return self.strides, self.anchors
        by_side = F.adaptive_avg_pool1d(self.anchors.flatten(0, 1).log().T, count * self.per_cell)
        return self.strides[:count], by_side.T.exp().unflatten(0, (count, -1))

    def parts_removed(self) -> None:
        """Called once a pruned network is built. Its card then lists only the heads that it has."""
        count = len(self.strides)
        while count > 1 and is_absent(dict(self.named_modules()).get(f"heads.{count - 1}", self)):
            count -= 1
        if count < len(self.strides):
            self.strides, self.anchors = self.levels(count)
            self.card = replace(self.card, strides=self.card.strides[:count], anchors=self.anchors.tolist())

    def flatten(self, maps: list[Tensor]) -> Tensor:
        """(batch, n, fields), ordered by level, row, column and anchor."""
        return torch.cat(
            [raw.permute(0, 2, 3, 1).reshape(len(raw), -1, self.fields) for raw in maps], 1
        ).float()

    def priors(self, maps: list[Tensor]) -> Tensor:
        """(n, 5) in the order of `flatten`: each prediction's column, row, stride and anchor."""
        levels = []
        for raw, stride, anchors in zip(maps, *self.levels(len(maps)), strict=True):
            rows, columns = (torch.arange(side, device=raw.device).float() for side in raw.shape[2:])
            parts = torch.broadcast_tensors(columns[:, None], rows[:, None, None], stride, *anchors.unbind(1))
            levels.append(torch.stack(parts, -1).flatten(0, 2))
        return torch.cat(levels)

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        flat = self.flatten(maps)
        scores = flat[..., 4:5].sigmoid()
        if len(self.card.classes) > 1:
            scores = scores * flat[..., 5:].sigmoid()
        return corners(flat[..., :4], *self.priors(maps).split([2, 1, 2], -1)), scores

    def assign(self, maps: list[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        """For each slot, the predictions that may learn it and whether they do: (batch, slots, n) twice.

        They are the ship's own cell and its two nearest neighbours, for every anchor within
        `MAX_ANCHOR_RATIO` of its size, and always for the best anchor.
        """
        boxes, (strides, anchors) = targets[..., 1:], self.levels(len(maps))
        misfit = (sizes(boxes).clamp(min=0.1)[:, :, None, None] / anchors).log().abs().amax(-1)
        limit = misfit.amin((2, 3), keepdim=True).exp().clamp(min=MAX_ANCHOR_RATIO).log() + 1e-4
        fits = (misfit <= limit) & (targets[..., 0] >= 0)[..., None, None]

        sides = torch.stack(
            [torch.stack([strides.new_full((), side) for side in raw.shape[:1:-1]]) for raw in maps]
        )
        counts = area(sides) * self.per_cell
        position = centres(boxes)[:, :, None, None] / strides[:, None, None]
        towards = torch.where(position.frac() < 0.5, -1.0, 1.0)
        moves = torch.eye(3, 2, device=boxes.device)
        cells = position.floor() + towards * moves
        inside = ((cells >= 0) & (cells < sides[:, None])).all(-1)
        first = (cells[..., 1] * sides[:, :1] + cells[..., 0]) * self.per_cell
        first = (first + (counts.cumsum(0) - counts)[:, None]) * inside
        indices = first.long()[..., None] + torch.arange(self.per_cell, device=boxes.device)
        return indices.flatten(2), (inside[..., None] & fits[:, :, :, None]).flatten(2)

    def picked(self, flat: Tensor, maps: list[Tensor], indices: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the boxes of the predictions at (batch, ...) `indices`."""
        chosen = pick(flat, indices.flatten(1)).unflatten(1, indices.shape[1:])
        return chosen, corners(chosen[..., :4], *self.priors(maps)[indices].split([2, 1, 2], -1))

    def loss(self, maps: list[Tensor], targets: Tensor) -> Tensor:
        flat = self.flatten(maps)
        indices, positive = self.assign(maps, targets)
        chosen, boxes = self.picked(flat, maps, indices)
        overlap = self.box_measure(boxes, targets[:, :, None, 1:])
        # In a crowd, a prediction that several ships may use learns only the one that it fits best.
        objectness, is_best = best_offers(flat, indices, overlap.detach().clamp(min=0) * positive)
        positive = positive & is_best

        each = self.box_weight * (1 - overlap)
        if (classes := len(self.card.classes)) > 1:
            wanted = targets[:, :, None, :1] == torch.arange(classes, device=flat.device)
            each = each + focal_loss(
                chosen[..., 5:], wanted.float().expand_as(chosen[..., 5:]), self.gamma
            ).sum(-1)
        total = (each * positive).sum() + focal_loss(flat[..., 4], objectness, self.gamma).sum()
        return total / positive.sum().clamp(min=len(flat))

    def distill(self, maps: list[Tensor], teacher_maps: list[Tensor]) -> Tensor:
        """Objectness everywhere; boxes and classes where the teacher sees a ship, by how sure it is.

        With fewer heads than the teacher, its surest boxes are assigned to them as labels are.
        """
        flat, teacher = self.flatten(maps), self.flatten(teacher_maps)
        objectness = teacher[..., 4].sigmoid()
        sureness, indices = objectness.topk(min(DISTILLED_CELLS, objectness.shape[1]))
        theirs, wanted = self.picked(teacher, teacher_maps, indices)
        if len(maps) < len(teacher_maps):
            indices, positive = self.assign(maps, F.pad(wanted, (1, 0)))
            theirs, wanted, sureness = theirs[:, :, None], wanted[:, :, None], sureness[..., None] * positive
            # Each prediction learns only from the surest box that it is given.
            objectness, is_best = best_offers(flat, indices, sureness)
            sureness = sureness * is_best
        (ours, boxes), weights = self.picked(flat, maps, indices), sureness.square()
        each = self.box_weight * (1 - ciou(boxes, wanted))
        if len(self.card.classes) > 1:
            each = each + focal_loss(
                ours[..., 5:], theirs[..., 5:].sigmoid().expand_as(ours[..., 5:]), self.gamma
            ).sum(-1)
        total = (each * weights).sum() + focal_loss(flat[..., 4], objectness, self.gamma).sum()
        return total / weights.sum().clamp(min=len(flat))


def best_offers(flat: Tensor, indices: Tensor, offers: Tensor) -> tuple[Tensor, Tensor]:
    """Each prediction's highest offer, (batch, n), and whether each offer at `indices` is that one."""
    best = torch.zeros_like(flat[..., 4]).scatter_reduce(1, indices.flatten(1), offers.flatten(1), "amax")
    return best, offers >= best.gather(1, indices.flatten(1)).view_as(offers)


def pick(rows: Tensor, indices: Tensor) -> Tensor:
    """Rows (batch, k) of a (batch, n, fields) tensor."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[-1]))
