"""Training a PruningNet, and its file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sarprune.prune.pruningnet import PruningNet
from sarprune.prune.traced import TracedModel
from sarprune.search.curriculum import Curriculum, caps_for
from sarprune.search.limits import Limits
from sarprune.training.device import place
from sarprune.training.history import HistoryEntry
from sarprune.training.loop import Trainer, train
from sarprune.training.recipe import Recipe
from sarprune.validation import Count, PositiveShare
from sarprune.weights.tensor_file import reading

DEFAULT_MAX_WIDTH = 0.75


@dataclass(frozen=True, kw_only=True)
class PruningNetSettings(Recipe):
    hidden: Count = 4
    """Hidden units of each generator. 0 is plain weight sharing."""
    max_width: PositiveShare | None = None
    """Widest share of the base that it covers: by default 0.75, or twice what a known budget needs."""

    def width_for(self, focus: Limits | None) -> float:
        if self.max_width or not focus:
            return self.max_width or DEFAULT_MAX_WIDTH
        return round(min(1.0, focus.uniform_share() * (2.5 if focus.genomes.structure else 2)), 2)


def train_pruningnet(
    base: TracedModel,
    settings: PruningNetSettings,
    focus: Limits | None,
    structure: bool,
    seed: int,
    checkpoint: Path,
) -> tuple[PruningNet, list[HistoryEntry]]:
    """With `focus`, most steps go to networks of that budget, and much wider ones are not covered."""
    max_width = settings.width_for(focus)
    net = PruningNet(base.model, base.space, caps_for(base.space, max_width), settings.hidden, base.ranking)
    curriculum = Curriculum(base.space, max_width, focus, seed, structure)
    trainer = Trainer(
        net,
        base.task,
        settings,
        seed=seed + 1,
        before_step=lambda step: net.select(curriculum(step)),
        checkpoint=checkpoint,
    )
    train("Training the PruningNet", trainer)
    return net, trainer.history


def file_header(net: PruningNet, base: TracedModel) -> dict[str, Any]:
    return {"caps": net.space.widths.tolist(), "hidden": net.hidden, "base": base.checksum}


def load_pruningnet(path: Path, base: TracedModel) -> PruningNet:
    with reading(path) as (state, header):
        if header["base"] != base.checksum:
            raise ValueError("it was trained for another base model")
        caps, features = tuple(header["caps"]), state["first_weight"].shape[-1]
        net = PruningNet(base.model, base.space, caps, header["hidden"], features=features)
        net.load_state_dict(state)
    return place(net, base.task.device)
