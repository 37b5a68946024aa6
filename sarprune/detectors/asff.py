"""Adaptively spatial feature fusion (Liu et al. 2019).

Each map's weight comes from one 1x1 convolution, as in the meta channel pruning paper's section 2.3.3.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sarprune.detectors.blocks import ConvUnit

Unit = Callable[[int, int, int, int], nn.Module]
"""Builds a layer from its inputs, outputs, kernel and stride."""


class FusionWeights(nn.Module):
    """Shares that sum to 1: (batch, maps, rows, columns), or (batch, maps, 1, 1) when pooled."""

    prune_broadcast = True

    def __init__(self, width: int, maps: int, pooled: bool) -> None:
        super().__init__()
        self.logits = nn.ModuleList(nn.Conv2d(width, 1, 1) for _ in range(maps))
        self.pooled = pooled

    def forward(self, maps: list[Tensor]) -> Tensor:
        logits = torch.cat([layer(x) for layer, x in zip(self.logits, maps, strict=True)], 1)
        if self.pooled:
            logits = F.adaptive_max_pool2d(logits, 1)
        return logits.softmax(1).to(logits.dtype)


def resizer(widths: Sequence[int], source: int, level: int, unit: Unit) -> nn.Module:
    """Bring the map of level `source` to the width and size of `level`. Level 0 is the finest."""
    if source == level:
        return nn.Identity()
    if source > level:
        return nn.Sequential(
            unit(widths[source], widths[level], 1, 1), nn.Upsample(scale_factor=2 ** (source - level))
        )
    pools = [nn.MaxPool2d(3, 2, 1) for _ in range(level - source - 1)]
    return nn.Sequential(*pools, unit(widths[source], widths[level], 3, 2))


class Asff(nn.Module):
    """One level's weighted sum of all levels."""

    def __init__(self, widths: Sequence[int], level: int, pooled: bool, unit: Unit = ConvUnit) -> None:
        super().__init__()
        self.resize = nn.ModuleList(resizer(widths, source, level, unit) for source in range(len(widths)))
        self.weights = FusionWeights(widths[level], len(widths), pooled)

    def forward(self, levels: list[Tensor]) -> Tensor:
        maps = [resize(x) for resize, x in zip(self.resize, levels, strict=True)]
        first, *rest = (x * share for x, share in zip(maps, self.weights(maps).split(1, 1), strict=True))
        return sum(rest, first)
