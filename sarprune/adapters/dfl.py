"""The anchor-free head of YOLOv8 and its relatives: decoding, assignment and losses.

A cell predicts its distance to each side of a box as a distribution over bins (Generalized Focal Loss, Li
et al. 2020), and cells are matched to ships by task alignment (TOOD, Feng et al. 2021). Where TOOD fills
tensors of ships by cells, only the ranking does so here: the rest works on each ship's few best cells.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sarprune.detectors.base import Detector
from sarprune.detectors.boxes import EPSILON, area, centres, ciou, sizes
from sarprune.detectors.head import DISTILLED_CELLS, pick

# The settings that Ultralytics documents, so that fine-tuning continues with the model's own objective.
BOX_WEIGHT, CLASS_WEIGHT, BINS_WEIGHT = 7.5, 0.5, 1.5
CELLS_PER_SHIP = 10
SCORE_POWER, OVERLAP_POWER = 0.5, 6


def corners(sides: Tensor, cells: Tensor) -> Tensor:
    """Boxes from (..., 4, bins) logits and their (..., 3) cells: each centre's x and y, and the stride."""
    # Not a matrix product, which autocast would run in 16 bits.
    reach = (sides.softmax(-1) * torch.arange(sides.shape[-1], device=sides.device)).sum(-1) * cells[..., 2:]
    return torch.cat([cells[..., :2] - reach[..., :2], cells[..., :2] + reach[..., 2:]], -1)


def distribution_loss(sides: Tensor, cells: Tensor, boxes: Tensor) -> Tensor:
    """Cross-entropy against the two bins around each side's true distance, averaged over the sides."""
    bins = torch.arange(sides.shape[-1], device=sides.device)
    reach = torch.cat([cells[..., :2] - boxes[..., :2], boxes[..., 2:] - cells[..., :2]], -1) / cells[..., 2:]
    wanted = (1 - (reach.clamp(0, len(bins) - 1)[..., None] - bins).abs()).clamp(min=0)
    return -(wanted * sides.log_softmax(-1)).sum(-1).mean(-1)


def pairwise_iou(ships: Tensor, boxes: Tensor) -> Tensor:
    """(batch, slots, 4) with (batch, n, 4). One axis at a time is several times faster than `boxes.iou`."""
    ours, theirs = ships[..., None].unbind(2), boxes.permute(2, 0, 1).contiguous()[:, :, None]
    width, height = (
        (ours[axis + 2].minimum(theirs[axis + 2]) - ours[axis].maximum(theirs[axis])).clamp_(min=0)
        for axis in (0, 1)
    )
    shared = width.mul_(height)
    return shared.div_((area(sizes(ships))[..., None] + EPSILON + area(sizes(boxes))[:, None]).sub_(shared))


@torch.no_grad()
def assign(boxes: Tensor, scores: Tensor, cells: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's best cells and the score that each should give, 0 if it may not learn the ship.

    Both are (batch, slots, k). A cell must lie in the box, which is widened to hold at least one, and
    learns only the ship that it overlaps most.
    """
    labels, ships = targets[..., 0].long(), targets[..., 1:]
    middles, halves = centres(ships), sizes(ships).maximum(cells[0, 2]) / 2
    across, down = (
        (cells[:, axis] - middles[..., axis, None]).abs_() <= halves[..., axis, None] for axis in (0, 1)
    )
    overlaps = pairwise_iou(ships, boxes)
    sureness = pick(scores.mT**SCORE_POWER, labels.clamp(min=0))
    alignments = sureness.mul_(overlaps**OVERLAP_POWER).masked_fill_(~(across & down), -1)
    alignment, indices = alignments.topk(min(CELLS_PER_SHIP, len(cells)), sorted=False)

    overlap = overlaps.gather(2, indices) * ((alignment >= 0) & (labels >= 0)[..., None])
    claims = torch.zeros_like(scores[..., 0]).scatter_reduce(
        1, indices.flatten(1), overlap.flatten(1), "amax"
    )
    overlap = overlap * (overlap >= claims.gather(1, indices.flatten(1)).view_as(overlap))
    alignment = alignment * (overlap > 0)
    return indices, alignment / (alignment.amax(2, keepdim=True) + 1e-30) * overlap.amax(2, keepdim=True)


class DflDetector(Detector):
    """Its maps hold the bins of the left, top, right and bottom side, then one logit for each class."""

    def flatten(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Bins (batch, n, 4 * bins) and class logits (batch, n, classes), by level, row and column."""
        flat, classes = torch.cat([raw.flatten(2).mT for raw in maps], 1).float(), len(self.card.classes)
        return flat.split([flat.shape[-1] - classes, classes], -1)

    def cells(self, maps: list[Tensor]) -> Tensor:
        """(n, 3) in the order of `flatten`: each cell's centre in input pixels, and its stride."""
        levels = []
        for raw, stride in zip(maps, self.card.strides, strict=True):
            rows, columns = (torch.arange(side, device=raw.device) + 0.5 for side in raw.shape[2:])
            parts = torch.broadcast_tensors(columns, rows[:, None], rows.new_ones(()))
            levels.append(torch.stack(parts, -1).flatten(0, 1) * stride)
        return torch.cat(levels)

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        bins, logits = self.flatten(maps)
        return corners(bins.unflatten(-1, (4, -1)), self.cells(maps)), logits.sigmoid()

    def loss(self, maps: list[Tensor], targets: Tensor) -> Tensor:
        (bins, logits), cells = self.flatten(maps), self.cells(maps)
        guesses = corners(bins.detach().unflatten(-1, (4, -1)), cells)
        indices, quality = assign(guesses, logits.detach().sigmoid(), cells, targets)
        sides, ships = pick(bins, indices.flatten(1)).view(*indices.shape, 4, -1), targets[:, :, None, 1:]
        own = cells[indices]
        each = BOX_WEIGHT * (1 - ciou(corners(sides, own), ships))
        each = each + BINS_WEIGHT * distribution_loss(sides, own, ships)

        places = indices * logits.shape[-1] + targets[..., :1].long().clamp(min=0)
        wanted = logits.new_zeros(len(logits), logits[0].numel())
        wanted = wanted.scatter_reduce(1, places.flatten(1), quality.flatten(1), "amax").view_as(logits)
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        return ((each * quality).sum() + CLASS_WEIGHT * entropy) / quality.sum().clamp(min=1)

    def distill(self, maps: list[Tensor], teacher_maps: list[Tensor]) -> Tensor:
        """Scores everywhere. Where the teacher sees a ship, its box and its bins (Zheng et al. 2022)."""
        (bins, logits), (teacher_bins, teacher_logits) = self.flatten(maps), self.flatten(teacher_maps)
        scores = teacher_logits.sigmoid()
        sureness, indices = scores.amax(-1).topk(min(DISTILLED_CELLS, scores.shape[1]))
        ours, theirs = (pick(side, indices).unflatten(-1, (4, -1)) for side in (bins, teacher_bins))
        own = self.cells(maps)[indices]
        divergence = F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="none").sum(-1).mean(-1)
        each = BOX_WEIGHT * (1 - ciou(corners(ours, own), corners(theirs, own))) + BINS_WEIGHT * divergence
        entropy, least = (
            F.binary_cross_entropy_with_logits(side, scores, reduction="sum")
            for side in (logits, teacher_logits)
        )
        return ((each * sureness).sum() + CLASS_WEIGHT * (entropy - least)) / sureness.sum().clamp(min=1)
