"""A model's size and cost, and what in it can be pruned."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sarprune.deploy.predictor import resolve_model
from sarprune.detectors import Detector
from sarprune.pipeline.base_model import open_detector
from sarprune.prune.cost import count_macs, count_params
from sarprune.prune.trace import trace


def example_for(model: Detector) -> Tensor:
    card = model.card
    return torch.rand(1, card.channels, card.imgsz, card.imgsz, generator=torch.Generator().manual_seed(0))


def size_of(model: Detector) -> dict[str, Any]:
    """`model` is on the CPU, in eval mode."""
    costs = {"params": count_params(model), "macs": count_macs(model, example_for(model))}
    return costs | {"imgsz": model.card.imgsz, "pruned_ratio": model.card.pruned_ratio}


def info(model: str | Path) -> dict[str, Any]:
    path = resolve_model(model, ".safetensors")
    if path.suffix.lower() in (".onnx", ".engine"):
        raise NotImplementedError
    detector = open_detector(path)
    space, card = trace(detector, lambda _: example_for(detector), [detector.card.imgsz]), detector.card
    return {
        "family": card.family,
        **size_of(detector),
        "file_bytes": path.stat().st_size,
        "classes": card.classes,
        "simulated": card.simulated,
        "provenance": card.provenance,
        "prunable": {group.name: group.width for group in space.groups},
        "optional_blocks": [block.name for block in space.blocks],
        "held": {name: f"{width} channels: {reason}" for name, width, reason in space.held},
    }
