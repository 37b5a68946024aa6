"""Genomes: the shape of a network apart from its overall size, which the budget then sets.

Independent random widths give jagged networks that train badly. So widths vary mostly together: in how
flat they are, and level by level.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sarprune.prune.space import ChannelSpace, Encoding

FLATTENING, LEVEL_NOISE, GROUP_NOISE = 0.35, 0.2, 0.1
"""Standard deviations of log widths."""
MUTATION_RATE = 0.25
NEARNESS = 0.5
"""The spread of widths around a centre, against their spread without one."""


def width_directions(space: ChannelSpace) -> np.ndarray:
    """(directions, groups): changes of log width, each of one standard deviation."""
    log_widths, levels = np.log(space.widths), np.log2([group.stride for group in space.groups]).round()
    by_level = (LEVEL_NOISE * (levels == level) for level in np.unique(levels))
    return np.array([FLATTENING * (log_widths.mean() - log_widths), *by_level])


class Centre(NamedTuple):
    """The network that genomes stay near."""

    shares: np.ndarray
    """Each group's log share of its base width."""
    blocks: np.ndarray
    """Whether each optional part stays."""
    view: np.ndarray | None = None
    """The genes of the input size and the stem. None leaves them free."""


class GenomeSpace:
    """A genome is each group's log share of its base width, then genes from 0 to 1.

    Those keep each optional part if they are over a half, and choose the input size and the stem. Without
    `structure`, they have no effect.
    """

    def __init__(self, space: ChannelSpace, structure: bool, centre: Centre | None = None) -> None:
        self.space, self.structure, self.centre = space, structure, centre
        self.groups, self.directions = len(space.groups), width_directions(space)
        self.kinds = np.unique([block.kind for block in space.blocks], return_inverse=True)[1]
        self.sizes = sorted({imgsz for imgsz, _ in space.views})
        self.stems = sorted({early for _, early in space.views}, reverse=True)

    def around(self, centre: Centre) -> "GenomeSpace":
        return GenomeSpace(self.space, self.structure, centre)

    def centre_at(self, genome: np.ndarray) -> Centre:
        return Centre(self.shares(genome).copy(), np.array(self.shape(genome).blocks, bool), genome[-2:])

    def central(self, choice: float = 1.0) -> np.ndarray:
        """The centre, or else equal shares, in the base's own shape. At a `choice` of 0, in the cheapest."""
        genome = np.concatenate([np.zeros(self.groups), np.full(len(self.kinds) + 2, choice)])
        if centre := self.centre:
            genome[:-2] = np.concatenate([centre.shares, centre.blocks * choice])
            genome[-2:] *= 1 if centre.view is None else centre.view
        return genome

    def random(self, rng: np.random.Generator) -> np.ndarray:
        """Near the centre, if there is one, and with its structure."""
        shares = (rng.normal(size=len(self.directions)) * rng.uniform(0.3, 1)) @ self.directions
        noise = rng.normal(0, GROUP_NOISE, self.groups)
        if self.centre:
            genome = self.central()
            self.shares(genome)[:] += NEARNESS * shares + noise
            return genome
        # Bases widen steeply towards their deep end. Small networks usually do better when flatter.
        return np.concatenate([shares + self.directions[0] + noise, self.random_parts(rng), rng.random(2)])

    def random_parts(self, rng: np.random.Generator) -> np.ndarray:
        """Parts of one kind tend to go together. Each count of outputs is as likely as any other."""
        stays = rng.random(len(self.kinds)) < rng.random(len(self.kinds))[self.kinds]
        outputs = self.space.outputs
        stays[outputs] = False
        wanted = outputs[: rng.integers(len(outputs) + 1)]
        while wanted:
            stays[wanted] = True
            wanted = [need for index in wanted for need in self.space.blocks[index].needs]
        return stays

    def mutate(self, genome: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Moves some widths, and switches about one part."""

        def steps(count: int, size: float) -> np.ndarray:
            return rng.normal(0, size, count) * (rng.random(count) < MUTATION_RATE)

        shares = steps(len(self.directions), 0.7) @ self.directions + steps(self.groups, GROUP_NOISE)
        stays = genome[self.groups : -2]
        stays = np.where(rng.random(len(stays)) * len(stays) < 1.5, 1 - stays, stays)
        view = (genome[-2:] + steps(2, 0.3)).clip(0, 1)
        return np.concatenate([self.shares(genome) + shares, stays, view])

    def shares(self, genome: np.ndarray) -> np.ndarray:
        return genome[: self.groups]

    def shape(self, genome: np.ndarray) -> Encoding:
        """The genome's parts, input size and stem, at the base's widths."""
        if not self.structure:
            return self.space.full
        size, stem = genome[-2:].clip(0, 0.999).tolist()
        return replace(
            self.space.full,
            blocks=self.space.consistent((genome[self.groups : -2] > 0.5).tolist()),
            imgsz=self.sizes[int(size * len(self.sizes))],
            early_stride=self.stems[int(stem * len(self.stems))],
        )
