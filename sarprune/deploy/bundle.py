"""Export, check and bundle a model."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sarprune.data.images import read_image
from sarprune.data.samples import Dataset
from sarprune.deploy.export import export_onnx
from sarprune.deploy.predictor import load_predictor, resolve_model, torch_predictor
from sarprune.deploy.targets import get_target
from sarprune.detectors import load_model
from sarprune.runtime.errors import SarpruneError
from sarprune.runtime.processing import letterbox, to_input


def deploy(
    model: str | Path,
    out: Path,
    *,
    target: str,
    dataset: Dataset | None = None,
    precision: str | None = None,
    jetpack: str | None = None,
    host: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    spec = get_target(target, jetpack)
    detector = load_model(resolve_model(model, ".safetensors"))
    card, path = detector.card, out / "model.onnx"
    example = torch.rand(1, card.channels, card.imgsz, card.imgsz)
    export_onnx(detector, example, path, opset=spec.opset, card=card, simplify=bool(find_spec("onnxsim")))
    images = (
        [read_image(s.image, card.channels, card.scaling) for s in dataset.split("val")[:4]]
        if dataset
        else []
    )
    exported, original, worst = load_predictor(path), torch_predictor(detector), 0.0
    for batch in [to_input(letterbox(image, card.imgsz)[0][None]) for image in images] or [example.numpy()]:
        for ours, theirs in zip(exported.network(batch), original.network(batch), strict=True):
            worst = max(worst, float(np.abs(ours - theirs).max()))
    if worst > 1e-2:
        raise SarpruneError(f"{path} differs from PyTorch by {worst:.3g}.")
    return {"bundle": str(out), "onnx": str(path), "target": target, "max_error": worst}
