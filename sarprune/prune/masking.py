"""Masking: making a whole network compute what a sliced one would, with no change of shapes.

Zeroing the weights that read a channel removes its every effect, whatever lies between its writer and its
readers. Zeroing a block's gates leaves only its shortcut.
"""

import numpy as np
from torch import Tensor

from sarprune.prune.space import ChannelSpace, Encoding


class Masks:
    """All of an encoding's masks as one vector, so that choosing an encoding is one copy to the device."""

    def __init__(self, space: ChannelSpace) -> None:
        self.space = space
        self.names = [f"{layer.name}.weight" for layer in space.readers]
        spans = [space.locate(layer.inputs) for layer in space.readers]
        self.lengths = [each[-1][1].stop for each in spans] + [1] * len(space.blocks)
        flat = [(group, span.stop - span.start) for each in spans for group, span in each]
        self.owners = np.concatenate(
            [np.full(length, -1 if group is None else group) for group, length in flat]
        )
        self.ranks = np.concatenate([np.arange(length) * (group is not None) for group, length in flat])

    def vector(self, encoding: Encoding) -> np.ndarray:
        channels = self.ranks < np.array((*encoding.widths, 1))[self.owners]
        return np.concatenate([channels, encoding.blocks], dtype=np.float32)

    def apply(self, state: dict[str, Tensor], vector: Tensor) -> dict[str, Tensor]:
        masked, parts = dict(state), vector.split(self.lengths)
        for name, mask in zip(self.names, parts, strict=False):
            masked[name] = masked[name] * mask.view(-1, *[1] * (masked[name].ndim - 2))
        for block, gate in zip(self.space.blocks, parts[len(self.names) :], strict=True):
            masked.update({name: masked[name] * gate for name in block.gates})
        return masked
