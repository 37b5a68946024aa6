"""The channel space: which channels of a model go together, as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self, TypedDict, TypeVar, cast

import numpy as np

Value = TypeVar("Value")


class EncodingFields(TypedDict):
    """An `Encoding` as JSON holds it."""

    widths: Sequence[int]
    blocks: Sequence[bool]
    imgsz: int
    early_stride: bool


@dataclass(frozen=True)
class Encoding:
    """One network in a channel space."""

    widths: tuple[int, ...]
    """Channels that each group keeps."""
    blocks: tuple[bool, ...]
    """Whether each optional part stays."""
    imgsz: int
    early_stride: bool = False
    """Whether the stem takes over the second convolution's stride of 2."""

    @classmethod
    def from_dict(cls, fields: EncodingFields) -> Self:
        return cls(tuple(fields["widths"]), tuple(fields["blocks"]), fields["imgsz"], fields["early_stride"])

    def to_dict(self) -> EncodingFields:
        return cast(EncodingFields, asdict(self))


@dataclass(frozen=True)
class Group:
    """Channels that can only be removed together, named after the first layer that writes them."""

    name: str
    width: int
    stride: float
    """Input pixels to one of its pixels."""
    pooled: bool
    """Whether it has no spatial extent, like the hidden width of SE. `--ratio` does not count these."""
    writers: int
    """Layers whose outputs are summed or multiplied into it."""
    copies: int = 1
    """How often it recurs in a layer's outputs: once for each part of a chunk, or group of a convolution."""


class Held(NamedTuple):
    """Channels that cannot be pruned."""

    name: str
    width: int
    reason: str


class Segment(NamedTuple):
    """A run of positions along a tensor's axis: all of a group's channels, or `fixed` positions of none."""

    group: int | None
    fixed: int = 0


@dataclass(frozen=True, kw_only=True)
class Block:
    """A `sarprune.weights.parts.Part` in a channel space. It refers to other blocks by their indices."""

    name: str
    kind: str
    modules: tuple[str, ...]
    removal: str
    gates: tuple[str, ...]
    """Tensors that silence it when they are zero."""
    needs: tuple[int, ...]
    serves_others: bool
    within: int | None = None
    joins: tuple[int, int] | None = None
    """The groups before and after a bypass. Without it they are the same channels."""


def block_of(blocks: Sequence[Block], name: str) -> int | None:
    """The innermost block that holds this module or tensor."""
    holders = [
        (len(module), index)
        for index, block in enumerate(blocks)
        for module in block.modules
        if f"{name}.".startswith(f"{module}.")
    ]
    return max(holders)[1] if holders else None


class Wiring(NamedTuple):
    """What becomes of each group when some blocks are gone."""

    written: np.ndarray
    """Whether a layer that stays writes it."""
    sources: np.ndarray
    """The group whose width it takes: itself, unless it follows a bypass."""
    caps: np.ndarray
    """The widest that it can be. 0 if it is gone."""


class Operator(NamedTuple):
    """A step that is neither a layer nor fused into one, such as pooling, resizing or a sum."""

    channels: tuple[Segment, ...]
    elements: float
    """Read and written for each of `channels`, at the model's own input size."""
    own_kernel: bool
    """False for arithmetic, which a runtime may fuse with its neighbours."""
    block: int | None


@dataclass(frozen=True)
class Layer:
    """A convolution or a linear layer."""

    name: str
    kernel_area: int
    groups: int
    """0 for a depthwise convolution, whose groups follow its width."""
    inputs: tuple[Segment, ...]
    outputs: tuple[Segment, ...]
    block: int | None
    input_axis: int = field(default=1, repr=False)
    """Of its weight: 0 for a transposed convolution."""


class View(NamedTuple):
    """The layers' geometry at one input size and stem."""

    positions: np.ndarray
    """Pixels at which each layer applies its weights: none for one that runs only in training."""
    strides: np.ndarray
    other_macs: int
    """What the layers do not account for, such as attention."""


@dataclass(frozen=True, eq=False)
class ChannelSpace:
    groups: tuple[Group, ...]
    held: tuple[Held, ...]
    blocks: tuple[Block, ...]
    layers: tuple[Layer, ...]
    """In the order that they run."""
    axes: dict[str, dict[int, tuple[Segment, ...]]]
    """For each parameter or buffer that pruning changes, the segments along each such axis."""
    shapes: dict[str, tuple[int, ...]]
    """Every parameter's shape in the traced model."""
    views: dict[tuple[int, bool], View]
    """By input size and `early_stride`. The first is the model's own."""
    counts: dict[tuple[str, str], list[tuple[Segment, ...]]] = field(default_factory=dict)
    """By module and attribute, the widths that the model's code splits channels by."""
    norms: tuple[str, ...] = ()
    """The GroupNorms over prunable channels."""
    aliases: dict[str, str | None] = field(default_factory=dict)
    """For each further name of a tensor, its first, or None if it is only a further name of its module."""
    operators: tuple[Operator, ...] = ()

    @property
    def full(self) -> Encoding:
        """The encoding that prunes nothing."""
        return Encoding(tuple(self.widths.tolist()), (True,) * len(self.blocks), *next(iter(self.views)))

    @cached_property
    def widths(self) -> np.ndarray:
        return np.array([group.width for group in self.groups])

    @cached_property
    def readers(self) -> tuple[Layer, ...]:
        """The layers that mix prunable channels. A channel that none of them reads has no effect."""
        return tuple(x for x in self.layers if x.groups and any(s.group is not None for s in x.inputs))

    def distinct(self, state: dict[str, Value]) -> dict[str, Value]:
        """What to swap into a model: each module's tensors once, and a shared one the same in each."""
        return {name: state[first] for name in state if (first := self.aliases.get(name, name))}

    def block_of(self, name: str) -> int | None:
        return block_of(self.blocks, name)

    def consistent(self, wanted: Sequence[bool]) -> tuple[bool, ...]:
        """Also drops the blocks that cannot stay without the unwanted ones, and those left with no use."""
        stays = tuple(map(bool, wanted))
        while True:
            needed = {
                need for block, kept in zip(self.blocks, stays, strict=True) if kept for need in block.needs
            }
            settled = tuple(
                stays[index]
                and all(stays[other] for other in (*block.needs, block.within) if other is not None)
                and (index in needed or not block.serves_others)
                for index, block in enumerate(self.blocks)
            )
            if settled == stays:
                return stays
            stays = settled

    def dropped(self, encoding: Encoding) -> list[Block]:
        return [block for block, stays in zip(self.blocks, encoding.blocks, strict=True) if not stays]

    @cached_property
    def outputs(self) -> list[int]:
        """The blocks that each give one of the model's outputs."""
        return [index for index, block in enumerate(self.blocks) if block.removal == "output"]

    def lost_outputs(self, encoding: Encoding) -> int:
        return sum(not encoding.blocks[index] for index in self.outputs)

    @cached_property
    def wiring(self) -> Callable[[tuple[bool, ...]], Wiring]:
        """Of an encoding's `blocks`."""
        return lru_cache(256)(self.wire)

    def wire(self, stays: tuple[bool, ...]) -> Wiring:
        if self.consistent(stays) != stays:
            raise ValueError("An encoding keeps a part without those that it needs. See `consistent`.")
        layers = [x for x in self.layers if x.groups and (x.block is None or stays[x.block])]
        written = np.zeros(len(self.groups), bool)
        written[[group for layer in layers for group, _ in layer.outputs if group is not None]] = True
        sources = np.arange(len(self.groups))
        joins = [
            block.joins for block, kept in zip(self.blocks, stays, strict=True) if block.joins and not kept
        ]
        # Groups are numbered in the order that they are first written.
        for before, after in sorted(joins):
            if written[sources[before]]:
                sources[sources == after] = sources[before]
        caps = self.widths * written[sources]
        np.minimum.at(caps, sources, caps.copy())
        return Wiring(written, sources, caps[sources])

    def kept_widths(self, encoding: Encoding) -> np.ndarray:
        """Each group's width in the encoding's network, given the blocks that it drops."""
        _, sources, caps = self.wiring(encoding.blocks)
        return np.minimum(np.array(encoding.widths)[sources], caps)

    def narrowed(self, widths: tuple[int, ...]) -> "ChannelSpace":
        """The space of this model once it is sliced to `widths`."""
        return replace(
            self, groups=tuple(replace(g, width=w) for g, w in zip(self.groups, widths, strict=True))
        )

    def locate(self, segments: tuple[Segment, ...]) -> list[tuple[int | None, slice]]:
        """Each segment's group and its positions along the axis."""
        spans, start = [], 0
        for group, fixed in segments:
            stop = start + (fixed if group is None else self.groups[group].width)
            spans.append((group, slice(start, stop)))
            start = stop
        return spans
