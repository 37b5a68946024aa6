"""The architecture that a file describes, checked before Ultralytics builds it.

Ultralytics evaluates the strings in such a description and looks its layers up among all of its globals.
So it is only ever given numbers and the names listed here.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sarprune.adapters.ultralytics.library import ultralytics_models
from sarprune.prune.cost import count_params

ACTIVATIONS = ("SiLU", "ReLU", "ReLU6", "LeakyReLU", "Hardswish", "Mish", "GELU")
"""Each gives 0 at 0, which dropping a block relies on."""
BLOCKS = ("Conv", "DWConv", "Bottleneck", "C2f", "C3", "C3k2", "C2PSA", "SPP", "SPPF")
JOINTS = {"nn.Upsample": [None, 2, "nearest"], "Concat": [1]}
SCALES = ("n", "s", "m", "l", "x")
MAX_LAYERS = 128
MAX_WIDTH = 4096
MAX_SETTING = 16
"""Bounds repeats, kernels, strides and factors."""
MAX_PARAMS = 300_000_000


def within(value: Any, limit: float) -> bool:
    if isinstance(value, list):
        return len(value) <= MAX_SETTING and all(not isinstance(x, list) and within(x, limit) for x in value)
    return value is None or (isinstance(value, int | float) and 0 <= value <= limit)


def check_layer(index: int, sources: Any, repeats: Any, kind: Any, arguments: Any) -> None:
    if kind not in (*BLOCKS, *JOINTS):
        raise ValueError(f"its layer {index} is a {kind!a:.40}, which is not supported")
    if not arguments:
        fits = False
    elif kind in JOINTS:
        fits = arguments == JOINTS[kind] and repeats == 1
    else:
        fits = within(arguments[0], MAX_WIDTH) and all(
            within(x, MAX_SETTING) for x in (repeats, *arguments[1:])
        )
    if not fits:
        raise ValueError(f"its layer {index} has the unsupported arguments {arguments!a:.60}")
    check_sources(index, sources)


def check_sources(index: int, sources: Any) -> None:
    listed = sources if isinstance(sources, list) else [sources]
    if not all(isinstance(source, int) and -max(index, 1) <= source < index for source in listed):
        raise ValueError(f"its layer {index} reads a layer that does not come before it")


@dataclass(frozen=True, kw_only=True)
class UltralyticsConfig:
    layers: list[list[Any]]
    """Backbone and neck, as Ultralytics' YAML lists them: source, repeats, name and arguments."""
    levels: list[int]
    """The layers that the head reads, finest first."""
    scale: str
    factors: list[float]
    """The scale's factors on depth and on width, and its cap on widths."""
    activation: str
    slope: float
    """Of LeakyReLU."""
    linear: list[str]
    """The convolutions that have no activation. Releases differ in this and in `depthwise_head`."""
    depthwise_head: bool

    def __post_init__(self) -> None:
        if len(self.layers) > MAX_LAYERS:
            raise ValueError(f"it has more than {MAX_LAYERS} layers")
        for index, layer in enumerate(self.layers):
            check_layer(index, *layer)
        check_sources(len(self.layers), self.levels)
        depth, width, cap = self.factors
        if self.scale not in SCALES or not (within([depth, width], 4) and within(cap, MAX_WIDTH)):
            raise ValueError(f"its scale {self.scale!a:.20}, {self.factors!a:.40}, is not supported")
        if self.activation not in ACTIVATIONS or not within(self.slope, 1):
            raise ValueError(f"its activation {self.activation!a:.40} is not supported")

    def new_activation(self) -> nn.Module:
        return nn.LeakyReLU(self.slope) if self.activation == "LeakyReLU" else getattr(nn, self.activation)()


def build_layers(config: UltralyticsConfig, channels: int, classes: int) -> nn.Sequential:
    """Ultralytics' own untrained layers, the last being its `Detect` head."""
    library = ultralytics_models()

    def build() -> nn.Sequential:
        description = {
            "nc": classes,
            "scale": config.scale,
            "scales": {config.scale: config.factors},
            "backbone": copy.deepcopy(config.layers),
            "head": [[config.levels, 1, "Detect", [classes]]],
        }
        return library.parse_model(description, channels, verbose=False)[0]

    try:
        with torch.device("meta"):
            if count_params(build()) > MAX_PARAMS:
                raise ValueError(f"it has more than {MAX_PARAMS:,} parameters")
        layers = build()
    except (AssertionError, ArithmeticError, IndexError, RuntimeError) as error:
        raise ValueError(f"its layers do not fit together ({error!r:.100})") from error
    head: Any = layers[-1]
    if library.Detect.legacy == config.depthwise_head:
        widths = [branch[0].conv.in_channels for branch in head.cv2]
        library.Detect.legacy = not config.depthwise_head
        layers[-1] = library.Detect(nc=classes, ch=widths)
    for name, unit in list(layers.named_modules()):
        if isinstance(unit, library.Conv):
            unit.act = nn.Identity() if name in config.linear else config.new_activation()
            unit.bn.eps = 1e-3
    return layers
