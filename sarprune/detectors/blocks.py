"""Darknet's building blocks."""

import torch
from torch import Tensor, nn


class ConvUnit(nn.Sequential):
    """Convolution, BatchNorm and leaky ReLU: the papers' CBL."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.activation = nn.LeakyReLU(0.1)


class Residual(nn.Module):
    prune_optional = True

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.reduce = ConvUnit(width, hidden)
        self.expand = ConvUnit(hidden, width, 3)
        # A quiet branch lets a deep stack train quickly, and makes it easier to drop.
        nn.init.constant_(self.expand.norm.weight, 0.3)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.expand(self.reduce(x))


class Spp(nn.Module):
    """Spatial pyramid pooling. Three chained 5x5 pools equal pools of 5, 9 and 13, and cost less."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.merge = ConvUnit(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [x]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        return self.merge(torch.cat(pyramid, 1))
