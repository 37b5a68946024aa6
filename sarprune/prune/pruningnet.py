"""The PruningNet: a hypernetwork that generates the weights of any network in a channel space.

As in MetaPruning (Liu et al. 2019), each convolution has two fully connected layers that map the encoding
to its weights. Here the hidden layer is small, and the second layer's bias starts as the trained,
importance-sorted weights, so that training begins from a working detector.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from sarprune.prune.cost import CostCounter
from sarprune.prune.masking import Masks
from sarprune.prune.slicing import Keep, set_early_stride, slice_model, slice_tensors, sliced_counts
from sarprune.prune.space import ChannelSpace, Encoding
from sarprune.training.device import to_device
from sarprune.weights.parts import without
from sarprune.weights.resize import set_counts

FEATURES, OUTPUT_FEATURES = 4, 2


class PruningNet(nn.Module):
    """Runs the network last given to `select`. With `hidden=0` it is plain weight sharing.

    On a GPU it masks, so that one CUDA graph serves all widths. On a CPU it slices, which saves the work.
    """

    code: Tensor
    mask: Tensor

    def __init__(
        self,
        model: nn.Module,
        space: ChannelSpace,
        caps: tuple[int, ...],
        hidden: int,
        keep: Keep | None = None,
        features: int | None = None,
    ) -> None:
        """`features` is how many a stored one reads. A new one reads those that vary in its space."""
        super().__init__()
        features = features or FEATURES + OUTPUT_FEATURES * bool(space.outputs)
        self.space, self.hidden = space.narrowed(caps), hidden
        self.body = slice_model(model, space, self.space.full, keep)
        """Its convolution weights are the second layers' biases. Its other parameters are shared."""
        self.counter, self.masks = CostCounter(self.space), Masks(self.space)
        self.generated = [f"{layer.name}.weight" for layer in space.layers] if hidden else []
        count, seeded = len(self.generated), torch.Generator().manual_seed(0)
        self.first_weight = nn.Parameter(torch.randn(count, hidden, features, generator=seeded) * 0.5)
        self.first_bias = nn.Parameter(torch.zeros(count, hidden))
        self.second_weights = nn.ParameterList(
            torch.zeros(hidden, self.body.get_parameter(name).numel()) for name in self.generated
        )
        self.register_buffer("code", torch.zeros(len(space.layers), features), persistent=False)
        self.register_buffer("mask", torch.zeros(sum(self.masks.lengths)), persistent=False)
        self.slices: bool | None = None
        """Overrides the choice between slicing and masking."""
        self.select(self.space.full)

    def features(self, encoding: Encoding) -> np.ndarray:
        """For each layer, about -1 to 1: its widths in and out, and the network's depth, stem and outputs.

        A head's anchors depend on which others stay, so one set of weights cannot serve every count of them.
        """
        (widths, _), (caps, _) = self.counter.vectors(encoding), self.counter.vectors(self.space.full)
        sides = [
            np.log(np.maximum(m @ widths, 1) / (m @ caps)) + math.log(2.5)
            for m in (self.counter.inputs, self.counter.outputs)
        ]
        depth = 2 * np.mean(encoding.blocks) - 1.5 if encoding.blocks else 0
        lost = self.space.lost_outputs(encoding)
        shape = depth, encoding.early_stride, 2 - 2 * min(lost, 2), 2 if lost == 1 else -1
        return np.stack(np.broadcast_arrays(*sides, *shape)[: self.code.shape[1]], 1).astype(np.float32)

    def select(self, encoding: Encoding) -> tuple[int, Hashable]:
        """Returns what a CUDA graph of this network depends on: the input size, the stem and the outputs."""
        self.encoding = encoding
        self.code.copy_(to_device(self.features(encoding), self.code.device))
        self.mask.copy_(to_device(self.masks.vector(encoding), self.mask.device))
        if any(early for _, early in self.space.views):
            set_early_stride(self.body, self.space, encoding.early_stride)
        return encoding.imgsz, (encoding.early_stride, *self.dropped_outputs())

    def dropped_outputs(self) -> list[str]:
        dropped = self.space.dropped(self.encoding)
        return [module for block in dropped if block.removal == "output" for module in block.modules]

    def generate(self) -> dict[str, Tensor]:
        """Every tensor of the widest network, for the selected encoding."""
        state = self.body.state_dict(keep_vars=True)
        if not self.hidden:
            return state
        with torch.autocast(self.code.device.type, enabled=False):
            units = ((self.first_weight * self.code[:, None]).sum(-1) + self.first_bias).tanh() / self.hidden
            for name, unit, second in zip(self.generated, units.unbind(), self.second_weights, strict=True):
                if state[name].requires_grad:
                    bias = state[name].movedim(1, -1)
                    state[name] = (bias + (unit @ second).view(bias.shape)).movedim(-1, 1)
        return state

    @property
    def slicing(self) -> bool:
        return not self.code.is_cuda if self.slices is None else self.slices

    @contextmanager
    def masked(self) -> Iterator[None]:
        """Meanwhile `body` is the selected network."""
        with (
            self.masks.applied(self.body, self.generate(), self.mask),
            without(self.body, self.dropped_outputs()),
        ):
            yield

    def forward(self, *inputs: Any) -> Any:
        if not self.slicing:
            with self.masked():
                return self.body(*inputs)
        state = slice_tensors(self.generate(), self.space, self.encoding)
        with self.reshaped(state):
            return functional_call(self.body, self.space.distinct(state), inputs, tie_weights=False)

    @contextmanager
    def reshaped(self, state: dict[str, Tensor]) -> Iterator[None]:
        """Leave out dropped blocks, and match depthwise groups and splits to the sliced weights."""
        dropped = [module for block in self.space.dropped(self.encoding) for module in block.modules]
        names = [x.name for x in self.space.layers if x.groups == 0 and f"{x.name}.weight" in state]
        depthwise: dict[str, Any] = {name: self.body.get_submodule(name) for name in names}
        for name, layer in depthwise.items():
            layer.groups = len(state[f"{name}.weight"])
        self.set_counts(self.encoding)
        try:
            with without(self.body, dropped):
                yield
        finally:
            self.set_counts(self.space.full)
            for layer in depthwise.values():
                layer.groups = layer.out_channels

    def set_counts(self, encoding: Encoding) -> None:
        if self.space.counts:
            set_counts(self.body, sliced_counts(self.body, self.space, encoding.widths))

    @torch.no_grad()
    def extract(self, encoding: Encoding) -> nn.Module:
        """A network of its own with generated weights. Its BatchNorm statistics need recalibrating."""
        self.select(encoding)
        return slice_model(self.body, self.space, encoding, state=self.generate())
