"""Which network the PruningNet trains at each step."""

import math

import numpy as np

from sarprune.prune.space import ChannelSpace, Encoding
from sarprune.prune.widths import AllowedWidths
from sarprune.search.genome import GenomeSpace
from sarprune.search.limits import Limits

MIN_WIDTH = 0.04
MIN_CAP = 48
FOCUSED_SHARE = 0.85
FOCUSED_TRIES = 8


def caps_for(space: ChannelSpace, max_width: float) -> tuple[int, ...]:
    """The widest that each group may be. Narrow groups cost little, so they keep more room."""
    wanted = np.ceil(np.maximum(space.widths * max_width, MIN_CAP) / 8).astype(int) * 8
    return tuple(np.minimum(wanted, space.widths).tolist())


class Curriculum:
    """Draws from the distribution that a search starts from: mostly at the budget of `focus`, if any."""

    def __init__(
        self, space: ChannelSpace, max_width: float, focus: Limits | None, seed: int, structure: bool
    ) -> None:
        self.max_width, self.focus, self.seed = max_width, focus, seed
        self.allowed = AllowedWidths(
            space, focus.alignment if focus else None, np.array(caps_for(space, max_width))
        )
        self.kinds = [GenomeSpace(space, False), GenomeSpace(space, structure)]

    def __call__(self, step: int) -> Encoding:
        rng = np.random.default_rng([self.seed, step])
        if (focus := self.focus) and rng.random() < FOCUSED_SHARE:
            for _ in range(FOCUSED_TRIES):
                if encoding := focus.encoding_of(focus.genomes.random(rng), self.allowed):
                    return encoding
        genomes = self.kinds[rng.integers(2)]
        genome, share = genomes.random(rng), rng.uniform(MIN_WIDTH**0.5, self.max_width**0.5) ** 2
        return self.allowed.scaled(genomes.shape(genome), genomes.shares(genome) + math.log(share))
