"""Overlap measures. Each takes two broadcastable (..., 4) tensors of corners and returns (...)."""

import math

import torch
from torch import Tensor

EPSILON = 1e-7


def sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def enclosing_sizes(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])


def area(size: Tensor) -> Tensor:
    # Not prod(): its gradient looks for zeros on the host, which a CUDA graph forbids.
    width, height = size.unbind(-1)
    return width * height


def iou(a: Tensor, b: Tensor) -> Tensor:
    low, high = torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:])
    shared = area((high - low).clamp(min=0))
    return shared / (area(sizes(a)) + area(sizes(b)) - shared + EPSILON)


def centre_penalty(a: Tensor, b: Tensor) -> Tensor:
    """DIoU's term (Zheng et al. 2020): squared centre distance over squared enclosing diagonal."""
    return (centres(a) - centres(b)).square().sum(-1) / (enclosing_sizes(a, b).square().sum(-1) + EPSILON)


def diou(a: Tensor, b: Tensor) -> Tensor:
    return iou(a, b) - centre_penalty(a, b)


def ciou(a: Tensor, b: Tensor) -> Tensor:
    """DIoU less a penalty for unlike aspect ratios."""
    overlap = iou(a, b)
    angle_a, angle_b = (torch.atan2(*(sizes(box) + EPSILON).unbind(-1)) for box in (a, b))
    aspect = 4 / math.pi**2 * (angle_a - angle_b).square()
    weight = (aspect / (1 - overlap + aspect + EPSILON)).detach()
    return overlap - centre_penalty(a, b) - weight * aspect


BOX_MEASURES = {"ciou": ciou}
"""The box loss is one minus the measure."""
