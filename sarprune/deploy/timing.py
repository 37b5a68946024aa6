"""Measured latency on this machine, at batch size 1."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sarprune.deploy.predictor import load_predictor
from sarprune.deploy.targets import get_target
from sarprune.runtime.errors import SarpruneError
from sarprune.runtime.session import Session
from sarprune.runtime.stopwatch import median_ms, summarise, time_calls

if TYPE_CHECKING:
    from torch import Tensor, nn


def measure_latency(module: "nn.Module", example: "Tensor", target: str, seconds: float = 0.3) -> float:
    """Median milliseconds of the network alone, on `cpu` (ONNX Runtime) or `cuda`."""
    from sarprune.deploy.cuda_graph import graph_latency_ms
    from sarprune.deploy.export import to_onnx

    if not get_target(target).local:
        raise SarpruneError(
            f"Only cpu and cuda can be timed here. Time {target} with its bundle's `run.py bench`."
        )
    if target == "cuda":
        return graph_latency_ms(module, example, seconds)
    session = Session(to_onnx(module, example, simplify=False).SerializeToString())
    batch = example.detach().cpu().float().contiguous().numpy()
    return median_ms(lambda: session(batch), seconds)


def bench(model: str | Path, device: str = "cpu", seconds: float = 1.0) -> dict[str, Any]:
    predictor = load_predictor(model, device)
    card = predictor.card
    batch = np.zeros((1, card.channels, card.imgsz, card.imgsz), np.float32)
    return summarise(time_calls(lambda: predictor.network(batch), seconds))
