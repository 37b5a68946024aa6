"""From the `.pt` file that Ultralytics' training wrote to a detector that computes the same."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sarprune.adapters.ultralytics.architecture import (
    ACTIVATIONS,
    MAX_WIDTH,
    SCALES,
    UltralyticsConfig,
    build_layers,
)
from sarprune.adapters.ultralytics.detector import UltralyticsDetector
from sarprune.adapters.ultralytics.records import Record, read_records
from sarprune.card import ModelCard
from sarprune.detectors import Detector
from sarprune.runtime.errors import SarpruneError
from sarprune.runtime.pixels import DEFAULT_SCALING

DEFAULT_IMGSZ = 640
MIN_CHIP_SIZE = 640
"""A file does not say how large its training images were. With this, the usual SAR chips are not tiled."""
MAX_IMGSZ = 4096
PROBE_SIDE = 64
MAX_MODULES = 10_000
STRIDES = {2, 4, 8, 16, 32}
SETTINGS = (
    "stride padding padding_mode dilation groups kernel_size eps negative_slope approximate scale_factor "
    "mode add num_heads scale d f"
)
"""The attributes that decide what a layer computes, beside its tensors."""


def walk(layers: Record) -> Iterator[tuple[str, Record]]:
    """Like `named_modules`, but it repeats a shared module, and stops at a cycle."""
    waiting = list(layers.state["_modules"].items())
    for _ in range(MAX_MODULES):
        if not waiting:
            return
        name, record = waiting.pop()
        yield name, record
        waiting += [(f"{name}.{key}", child) for key, child in record.state["_modules"].items() if child]
    raise ValueError(f"it has more than {MAX_MODULES:,} modules")


def read_config(description: dict[str, Any], records: dict[str, Record]) -> UltralyticsConfig:
    """Layers come from the stored YAML. Activations come from the modules: YAML gives them as code."""
    *body, (levels, _, _, _) = description["backbone"] + description["head"]
    if description.get("end2end") or description.get("reg_max", 16) != 16:
        raise ValueError("it has an end-to-end head or another number of bins than 16, as YOLO26 does")
    factors = (description.get("depth_multiple", 1.0), description.get("width_multiple", 1.0), MAX_WIDTH)
    scale = description.get("scale")
    if scales := description.get("scales"):
        scale = scale or next(iter(scales))
        factors = scales[scale]
    activations = {name[: -len(".act")]: record for name, record in records.items() if name.endswith(".act")}
    usual = next(record for record in activations.values() if record.kind in ACTIVATIONS)
    return UltralyticsConfig(
        layers=[
            [sources, repeats, kind, [None if value == "None" else value for value in arguments]]
            for sources, repeats, kind, arguments in body
        ],
        levels=levels,
        scale=scale if scale in SCALES else "n",
        factors=list(factors),
        activation=usual.kind,
        slope=usual.state.get("negative_slope", 0.01),
        linear=sorted(name for name, record in activations.items() if record.kind == "Identity"),
        depthwise_head=f"{len(body)}.cv3.0.0.0" in records,
    )


def copy_weights(layers: nn.Sequential, records: dict[str, Record]) -> None:
    """Fill the layers, checking that they are the stored ones: a model may have been edited since."""
    modules = dict(list(layers.named_modules(remove_duplicate=False))[1:])
    if odd := sorted(modules.keys() ^ records.keys()):
        raise ValueError(f"its model.{odd[0]:.60} is not as its YAML says, as after fusing or editing")
    for name, module in modules.items():
        state, kind = records[name].state, records[name].kind.removeprefix("Sync")
        settings = [] if kind == "Detect" else vars(module).keys() & state.keys() & set(SETTINGS.split())
        ours = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
        stored = {k: v for k, v in (state["_parameters"] | state["_buffers"]).items() if v is not None}
        if (
            kind != type(module).__name__
            or any(state[key] != getattr(module, key) for key in settings)
            or {k: v.shape for k, v in stored.items()} != {k: v.shape for k, v in ours.items()}
        ):
            raise ValueError(f"its model.{name} is not as its YAML says, as after pruning or editing")
        for key, tensor in ours.items():
            if not tensor.detach().copy_(stored[key].detach()).isfinite().all():
                raise ValueError(f"its model.{name}.{key} is not finite, so its training diverged")


def read_detector(path: Path) -> Detector:
    saved = read_records(path)
    model = isinstance(saved, dict) and (saved.get("ema") or saved.get("model"))
    if not isinstance(model, Record) or model.kind != "DetectionModel":
        raise ValueError("it holds no Ultralytics model")
    records = dict(walk(model.find("model")))
    config = read_config(model.state["yaml"], records)
    head, names = records[str(len(config.layers))].state, model.state["names"]
    strides = head["stride"][:8].int().tolist()
    if not STRIDES.issuperset(strides):
        raise ValueError(f"its strides are {strides}, and those past 32 are not supported")
    classes = [str(names[index]) for index in range(head["nc"])]
    side = torch.tensor((saved.get("train_args") or {}).get("imgsz") or DEFAULT_IMGSZ).max().item()
    if not 0 < side <= MAX_IMGSZ:
        raise ValueError(f"its input size is {side}, and the limit is {MAX_IMGSZ}")
    imgsz, channels = int(-(-side // 32) * 32), records["0.conv"].state["in_channels"]
    layers = build_layers(config, channels, len(classes))
    copy_weights(layers, records)
    card = ModelCard(
        family="ultralytics",
        config=asdict(config),
        classes=classes,
        imgsz=imgsz,
        channels=channels,
        chip_size=max(imgsz, MIN_CHIP_SIZE),
        head="dfl",
        strides=strides,
        nms="iou",
        scaling=dict(DEFAULT_SCALING),
        provenance={"adapted_from": path.name, "licence": "AGPL-3.0"},
    )
    detector = UltralyticsDetector(card, layers).eval()
    with torch.no_grad():
        maps = detector(torch.zeros(1, channels, PROBE_SIDE, PROBE_SIDE))
    if [PROBE_SIDE / raw.shape[-1] for raw in maps] != strides:
        raise ValueError(f"its maps do not have the strides {strides} that it states")
    return detector


def load_checkpoint(path: Path | str) -> Detector:
    """The detector in a YOLOv5u, YOLOv8 or YOLO11 `.pt` file, in FP32 on the CPU and ready to predict."""
    path = Path(path)
    if not path.is_file():
        raise SarpruneError(f"{path} does not exist. Give the path of a .pt file: sarprune downloads none.")
    try:
        return read_detector(path)
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        StopIteration,
        RuntimeError,
        OSError,
    ) as error:
        cause = error if isinstance(error, ValueError | OSError) else f"it is malformed ({error!r:.100})"
        raise SarpruneError(
            f"{path} cannot be used: {cause}. Give the best.pt or last.pt that Ultralytics wrote while "
            "training a YOLOv5u, YOLOv8 or YOLO11 detector."
        ) from error
