"""The pruning methods that the search is compared with.

Each returns a sliced network that has yet to be fine-tuned, and its encoding. They choose widths only:
every block stays, and so does the input size.
"""

from collections.abc import Callable

from torch import nn

from sarprune.prune.baselines.lamp import prune_by_lamp
from sarprune.prune.baselines.problem import Problem
from sarprune.prune.baselines.slimming import prune_by_slimming
from sarprune.prune.baselines.thinet import prune_by_thinet
from sarprune.prune.baselines.uniform import prune_uniformly
from sarprune.prune.space import Encoding

METHODS: dict[str, Callable[[Problem], tuple[nn.Module, Encoding]]] = {
    "ns": prune_by_slimming,
    "thinet": prune_by_thinet,
    "uniform": prune_uniformly,
    "lamp": prune_by_lamp,
}

__all__ = ["METHODS", "Problem"]
