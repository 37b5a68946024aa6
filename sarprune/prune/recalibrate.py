"""Fresh BatchNorm statistics for a network whose channels have changed."""

import torch
from torch import Tensor, nn

from sarprune.training.device import autocast, place
from sarprune.training.narrow_norm import folded_norms
from sarprune.training.task import Task

CALIBRATION_IMAGES = 48


def calibration_inputs(task: Task, imgsz: int) -> Tensor:
    """Training inputs, drawn the same way every time."""
    batches: list[Tensor] = []
    while sum(map(len, batches)) < CALIBRATION_IMAGES:
        batches.append(task.prepare(task.draw(len(batches), 1.0), imgsz)[0])
    return torch.cat(batches)[:CALIBRATION_IMAGES]


@torch.no_grad()
def recalibrate(model: nn.Module, inputs: Tensor) -> None:
    """Replace the statistics with those of one batch, and leave the model in eval mode."""
    norms = {m: m.momentum for m in model.eval().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
    for norm in norms:
        norm.train().momentum = 1.0
    with autocast(inputs.device), folded_norms(model):
        model(inputs)
    for norm, momentum in norms.items():
        norm.eval().momentum = momentum


def recalibrated(model: nn.Module, task: Task, imgsz: int) -> nn.Module:
    recalibrate(place(model, task.device), calibration_inputs(task, imgsz))
    return model
