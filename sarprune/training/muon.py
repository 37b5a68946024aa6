"""Muon (Jordan et al. 2024): momentum, orthogonalised before it is applied.

`torch.optim.Muon` takes only matrices, one at a time. Here convolutions of similar shapes are padded with
zeros into one stack, which leaves each result unchanged and needs far fewer kernels.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sarprune.training.device import half_dtype

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalise(stack: Tensor) -> Tensor:
    """Bring the singular values of each (rows <= columns) matrix close to 1."""
    x = stack / (stack.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if half_dtype(x.device.type) else x
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def as_matrix(weight: Tensor) -> Tensor:
    """A view of a channels-last weight with its shorter side first."""
    matrix = weight.permute(0, 2, 3, 1).view(len(weight), -1)
    return matrix if len(matrix) <= matrix.shape[1] else matrix.T


class Muon(torch.optim.Optimizer):
    """For channels-last convolution weights. Updates are scaled to AdamW's size, so both share a rate."""

    _step_supports_amp_scaling = True

    def __init__(self, weights: Sequence[Tensor], lr: Tensor, weight_decay: float) -> None:
        alike = defaultdict(list)
        for weight in weights:
            rows, columns = as_matrix(weight).shape
            alike[max(rows - 1, 31).bit_length(), max(columns - 1, 511).bit_length()].append(weight)
        super().__init__(
            [{"params": group} for group in alike.values()], {"lr": lr, "weight_decay": weight_decay}
        )
        self.sizes = []
        for first, *rest in alike.values():
            shapes = torch.tensor([as_matrix(weight).shape for weight in (first, *rest)])
            padded = (shapes.amax(0) + 7) // 8 * 8
            self.state[first]["momentum"] = first.new_zeros(len(shapes), *padded.tolist())
            self.sizes.append((0.2 * shapes[:, 1, None, None].sqrt()).to(first.device))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        overflowed = getattr(self, "found_inf", None)
        for group, size in zip(self.param_groups, self.sizes, strict=True):
            weights, lr = group["params"], group["lr"]
            momentum = self.state[weights[0]]["momentum"]
            stack = torch.zeros_like(momentum)
            matrices = [as_matrix(weight) for weight in weights]
            slots = [
                slot[: len(matrix), : matrix.shape[1]] for slot, matrix in zip(stack, matrices, strict=True)
            ]
            for slot, weight in zip(slots, weights, strict=True):
                if weight.grad is not None:
                    slot.copy_(as_matrix(weight.grad))
            if overflowed is not None:
                stack.masked_fill_(overflowed > 0, 0)
            momentum.lerp_(stack, 1 - MOMENTUM)
            torch.mul(orthogonalise(stack.lerp_(momentum, MOMENTUM)), size * lr, out=stack)
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            for matrix, slot in zip(matrices, slots, strict=True):
                matrix.sub_(slot)
