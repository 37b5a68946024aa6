"""Ranking each group's channels by how much the loss depends on them."""

import copy

import torch
from torch import Tensor, nn

from sarprune.prune.space import ChannelSpace
from sarprune.training.device import autocast, place
from sarprune.training.task import Task

BATCHES = 12


def rank_channels(model: nn.Module, space: ChannelSpace, task: Task) -> list[Tensor]:
    """Most important first, by the squared derivative of the loss in a gate on the channel.

    This is the first-order Taylor criterion of Molchanov et al. 2019, on training batches.
    """
    model = place(copy.deepcopy(model), task.device).train().requires_grad_()
    weights = [model.get_parameter(f"{layer.name}.weight") for layer in space.readers]
    totals = [torch.zeros(width, device=task.device) for width in space.widths]
    for seed in range(BATCHES):
        inputs, targets = task.prepare(task.draw(seed, 1.0), task.sizes[0])
        with autocast(task.device):
            loss = task.loss(model(inputs), targets)
        # The factor keeps 16-bit gradients from vanishing.
        gradients = torch.autograd.grad(loss * 64, weights, materialize_grads=True)
        slopes = [torch.zeros_like(total) for total in totals]
        for layer, weight, gradient in zip(space.readers, weights, gradients, strict=True):
            by_input = (weight.detach() * gradient).transpose(0, 1).flatten(1).sum(1).nan_to_num(0, 0, 0)
            for group, span in space.locate(layer.inputs):
                if group is not None:
                    slopes[group] += by_input[span]
        totals = [total + slope.square() for total, slope in zip(totals, slopes, strict=True)]
    return [total.argsort(descending=True, stable=True).cpu() for total in totals]
