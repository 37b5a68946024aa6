"""From a trained PruningNet to one network: evolution, steering, evolution again, then the race."""

import copy
import math
import time
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from deap import tools
from torch import nn

from sarprune.prune.pruningnet import PruningNet
from sarprune.prune.recalibrate import recalibrated
from sarprune.prune.space import Encoding
from sarprune.prune.traced import TracedModel
from sarprune.prune.widths import AllowedWidths
from sarprune.ranks import first_rank_only
from sarprune.search.evolution import Candidate, SearchSettings, evolve, pareto_front
from sarprune.search.fitness import Fitness
from sarprune.search.genome import Centre
from sarprune.search.limits import Limits
from sarprune.search.race import choose_finalists, race
from sarprune.search.records import (
    CANDIDATES,
    CHOSEN,
    RACED,
    SCOUTED,
    STEERED,
    FrontPoint,
    FrontResult,
    RaceRow,
    SearchNotes,
    Weights,
)
from sarprune.search.selection import Selection
from sarprune.search.steering import Steering
from sarprune.training.loop import Trainer, train
from sarprune.training.recipe import Recipe
from sarprune.weights.tensor_file import reading
from sarprune.work_folder import WorkFolder

SCOUTING_SHARE = 2 / 3
"""Of the candidates, those that choose a structure before steering."""


@dataclass(frozen=True, kw_only=True)
class Search:
    base: TracedModel
    net: PruningNet
    limits: Limits
    settings: SearchSettings
    steering: Recipe
    racing: Recipe
    """Both recipes take their steps from `settings`."""
    seed: int
    folder: WorkFolder

    @cached_property
    def allowed(self) -> AllowedWidths:
        """The widths that the PruningNet covers."""
        return AllowedWidths(self.base.space, self.limits.alignment, self.net.space.widths)

    def best_network(self) -> Selection:
        if not self.folder.has(CHOSEN):
            self.choose()
        chosen = self.folder.read_json(CHOSEN)
        network = self.network_of(encoding := Encoding.from_dict(chosen["encoding"]))
        if self.folder.has(RACED):
            with reading(self.folder.path / RACED) as (state, _):
                network.load_state_dict(state)
        return Selection(network, encoding, chosen["notes"])

    def choose(self) -> None:
        started = time.perf_counter()
        scouted = self.evolved(self.net, self.limits, self.scouts, SCOUTED) if self.scouts else []
        net, limits = self.steered(scouted)
        candidates = self.evolved(net, limits, self.settings.candidates - len(scouted))
        seconds = time.perf_counter() - started
        finalists = [
            limits.fit_by_timing(partial(limits.encoding_of, finalist.genome, self.allowed))
            for finalist in choose_finalists(candidates, self.base.space, self.settings.finalists)
        ]
        networks = {encoding: self.network_of(encoding, net) for encoding in finalists if encoding}
        weights: dict[Encoding, Weights] = dict.fromkeys(
            networks, "pruningnet" if net is self.net else "steered"
        )
        if (uniform := limits.fit_by_timing(self.allowed.uniform)) and uniform not in networks:
            # Steering trains the PruningNet away from the uniform network, so that gets the earlier weights.
            networks[uniform], weights[uniform] = self.network_of(uniform), "pruningnet"
        if not networks:
            # The machine is slower than when it was timed, and only the leanest structure may still fit.
            if not (lean := limits.fit_by_timing(partial(self.allowed.uniform, shape=limits.smallest))):
                raise limits.timing_refusal()
            networks[lean], weights[lean] = self.network_of(lean), "pruningnet"
        recipe = replace(self.racing, steps=self.settings.race_steps)
        winner, scores = race(networks, self.base.task, recipe, self.seed + 5)
        notes = SearchNotes(
            weights=weights[winner],
            race=[
                RaceRow(encoding=each.to_dict(), weights=weights[each], score=heats[-1], heats=len(heats))
                for each, heats in scores.items()
                if heats
            ],
            search_seconds=seconds,
            fitness=[candidate.fitness.values[0] for candidate in scouted + candidates],
            uniform=uniform.to_dict() if uniform else None,
            uniform_won=winner == uniform,
        )
        self.folder.write_tensors(RACED, networks[winner].state_dict(), {})
        self.folder.write_json(CHOSEN, {"encoding": winner.to_dict(), "notes": notes})

    @property
    def scouts(self) -> int:
        steers_a_structure = self.settings.steering_steps and self.limits.genomes.structure
        return int(SCOUTING_SHARE * self.settings.candidates) if steers_a_structure else 0

    def front(self) -> FrontResult:
        """The networks that no other beats on both fitness and cost, up to the budget."""
        limits = self.limits
        candidates = self.evolved(self.net, limits, self.settings.candidates, pareto=True)
        points = [
            FrontPoint(
                point=index,
                fitness=best.fitness.values[0],
                **limits.costs(best.encoding),
                encoding=best.encoding.to_dict(),
            )
            for index, best in enumerate(pareto_front(candidates))
        ]
        return FrontResult(
            cost=limits.main_cost_name,
            estimated=bool(limits.latency and limits.latency.table.estimated),
            points=points,
            candidates=[candidate.fitness.values for candidate in candidates],
        )

    def steered(self, scouted: list[Candidate]) -> tuple[PruningNet, Limits]:
        """A copy of the PruningNet that has trained around the best of `scouted`, and limits around it."""
        if not self.settings.steering_steps:
            return self.net, self.limits
        net = copy.deepcopy(self.net)
        if not self.folder.has(STEERED):
            genomes = self.limits.genomes
            self.steer(
                net, genomes.centre_at(tools.selBest(scouted, 1)[0].genome if scouted else genomes.central())
            )
        with reading(self.folder.path / STEERED) as (state, header):
            net.load_state_dict(state)
            return net, self.limits.around(Centre(*map(np.array, header["centre"])))

    @first_rank_only
    def steer(self, net: PruningNet, centre: Centre) -> None:
        steps = self.settings.steering_steps
        steering = Steering(net, self.limits, self.allowed, centre, steps, self.seed)
        trainer = Trainer(
            net,
            self.base.task,
            replace(self.steering, steps=steps),
            seed=self.seed + 4,
            before_step=steering.before_step,
            after_backward=steering.after_backward,
            alone=True,
        )
        train("Steering the widths", trainer)
        # Any scores kept here came from other weights.
        self.folder.remove(CANDIDATES)
        header = {"centre": [np.asarray(part).tolist() for part in centre]}
        self.folder.write_tensors(STEERED, net.state_dict(), header)

    def evolved(
        self, net: PruningNet, limits: Limits, count: int, log: str = CANDIDATES, pareto: bool = False
    ) -> list[Candidate]:
        genomes, allowed = limits.genomes, self.allowed
        widest = math.log(allowed.caps.sum() / self.base.space.widths.sum())

        def encoding_of(genome: np.ndarray) -> Encoding | None:
            """For a front, a genome has a size of its own, and the budget only bounds it."""
            if pareto:
                encoding = allowed.scaled(genomes.shape(genome), genomes.shares(genome) + widest)
                if limits.fits(encoding):
                    return encoding if limits.lean_enough(encoding) else None
            return limits.encoding_of(genome, allowed)

        fitness = Fitness(net, self.base.task, self.folder, log)
        # Each generation is a like share of the candidates, however they are divided.
        population = -(-self.settings.population * count // self.settings.candidates)
        settings = replace(self.settings, candidates=count, population=population)
        return evolve(genomes, encoding_of, fitness, limits.main_cost, settings, self.seed, pareto)

    def network_of(self, encoding: Encoding, net: PruningNet | None = None) -> nn.Module:
        return recalibrated((net or self.net).extract(encoding), self.base.task, encoding.imgsz)
