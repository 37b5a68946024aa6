"""Overlap measures. Each takes two broadcastable (..., 4) tensors of corners and returns (...)."""

import math

import torch
from torch import Tensor

EPSILON = 1e-7
SIOU_SHAPE_POWER = 4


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


def siou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less SIoU's distance and shape costs (Gevorgyan 2022): the LMSD-YOLO paper's Equations 11 to 24."""
    offset = centres(a) - centres(b)
    # Equation 14 equals the sine of twice the angle. With no arcsine and no root, its gradient is finite.
    angle = 2 * area(offset.abs()) / (offset.square().sum(-1) + EPSILON)
    rho = (offset / (enclosing_sizes(a, b) + EPSILON)).square()
    distance = 1 - ((angle[..., None] - 2) * rho).exp()
    omega = (sizes(a) - sizes(b)).abs() / (torch.maximum(sizes(a), sizes(b)) + EPSILON)
    shape = (1 - (-omega).exp()).pow(SIOU_SHAPE_POWER)
    return iou(a, b) - (distance + shape).sum(-1) / 2


BOX_MEASURES = {"ciou": ciou, "siou": siou}
"""The box loss is one minus the measure."""
