"""The ways to arrive at a pruned network that is ready for fine-tuning."""

import math
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from sarprune.prune.baselines import METHODS, Problem
from sarprune.prune.recalibrate import recalibrated
from sarprune.prune.slicing import slice_model
from sarprune.prune.space import Encoding
from sarprune.prune.widths import Fits
from sarprune.search.budget import Budget
from sarprune.search.evolution import Candidate, evolve
from sarprune.search.fitness import Fitness
from sarprune.search.race import Entrant, Race, choose_finalists
from sarprune.training.recipe import Recipe

if TYPE_CHECKING:
    from sarprune.pipeline.workbench import Workbench


@dataclass(frozen=True)
class Start:
    network: nn.Module
    encoding: Encoding
    notes: dict[str, Any]
    """How it was chosen, for the stage's result."""


def build(bench: "Workbench", entrant: Entrant) -> nn.Module:
    encoding = entrant.encoding
    if entrant.weights == "base":
        network = slice_model(bench.model, bench.space, encoding, bench.ranking)
    else:
        network = bench.pruningnet.extract(encoding)
    return recalibrated(network, bench.task, encoding.imgsz)


def new_race(bench: "Workbench", stage: str) -> Race:
    _ = bench.ranking  # Every rank must take part in this, and only some will build a cut.
    recipe = replace(bench.settings.finetune, steps=bench.settings.search.race_steps)
    cache = bench.run.stage(stage) / "race.json"
    return Race(partial(build, bench), bench.task, recipe, bench.settings.seed + 2, cache)


def by_race(bench: "Workbench", stage: str, encodings: list[Encoding]) -> Start:
    """The encodings race from generated weights, and the best one then races a cut of the base."""
    race = new_race(bench, stage)
    best = race.winner([Entrant(encoding, "pruningnet") for encoding in encodings])
    best = race.winner([best, Entrant(best.encoding, "base")])
    return Start(build(bench, best), best.encoding, {"weights": best.weights, "race": race.rows()})


def run_evolution(bench: "Workbench", stage: str, budget: Budget, pareto: bool = False) -> list[Candidate]:
    limits, ladder = bench.limits(budget), bench.searchable(budget)
    genetics, widest = limits.genetics, math.log(ladder.caps.sum() / bench.space.widths.sum())

    def express(genome: np.ndarray) -> Encoding | None:
        """For a front, a genome has a size of its own, and the budget only bounds it."""
        if pareto:
            encoding = ladder.scaled(genetics.shape(genome), genetics.shares(genome) + widest)
            if limits.fits(encoding):
                return encoding
        return limits.express(genome, ladder)

    fitness = Fitness(bench.pruningnet, bench.task, bench.run.stage(stage) / "candidates.jsonl")
    settings = bench.settings
    return evolve(genetics, express, fitness, limits.main_cost, settings.search, settings.seed, pareto)


def by_search(bench: "Workbench", stage: str, budget: Budget) -> Start:
    limits, ladder, started = bench.limits(budget), bench.searchable(budget), time.perf_counter()
    candidates = run_evolution(bench, stage, budget)
    notes = {
        "search_seconds": time.perf_counter() - started,
        "fitness": [candidate.fitness.values[0] for candidate in candidates],
    }
    finalists = choose_finalists(candidates, bench.settings.search.finalists)
    timed = [limits.settle(partial(limits.express, finalist.genome, ladder)) for finalist in finalists]
    uniform = limits.settle(ladder.uniform)
    if not (encodings := [encoding for encoding in (*timed, uniform) if encoding]):
        raise limits.timing_refusal()
    start = by_race(bench, stage, encodings)
    notes |= {"uniform": uniform and asdict(uniform), "uniform_won": start.encoding == uniform}
    return replace(start, notes=start.notes | notes)


def by_baseline(bench: "Workbench", method: str, budget: Budget) -> Start:
    limits, networks = bench.limits(budget), {}
    # Network Slimming gets as much training as the PruningNet does.
    sparsity = Recipe(steps=bench.settings.pruningnet.steps, lr=bench.settings.pruningnet.lr)
    folder = bench.run.stage(f"baselines-{sparsity.steps}-{sparsity.lr}-{bench.base_checksum:08x}")
    folder.mkdir(parents=True, exist_ok=True)

    def prune(fits: Fits) -> Encoding | None:
        if limits.ladder.uniform(fits) is None:
            return None
        problem = Problem(
            model=bench.model,
            space=bench.space,
            task=bench.task,
            ladder=limits.ladder,
            fits=fits,
            seed=bench.settings.seed,
            sparsity=sparsity,
            folder=folder,
        )
        network, encoding = METHODS[method](problem)
        networks[encoding] = network
        return encoding

    if (encoding := limits.settle(prune)) is None:
        narrowest = limits.ladder.scaled(bench.space.full, -math.inf)
        raise limits.timing_refusal() if limits.fits(narrowest) else limits.refusal(narrowest)
    return Start(recalibrated(networks[encoding], bench.task, encoding.imgsz), encoding, {})
