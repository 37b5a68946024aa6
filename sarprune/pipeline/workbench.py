"""Pruning one trained model, whatever it is: the PruningNet, the search, the baselines and fine-tuning."""

import copy
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from sarprune.detectors import Detector, load_model, restore_module, save_model
from sarprune.detectors.model_file import checksum, reading, write_tensors
from sarprune.pipeline.run import Run, read_json
from sarprune.pipeline.settings import Settings, as_dict
from sarprune.prune.cost import CostCounter
from sarprune.prune.importance import rank_channels
from sarprune.prune.pruningnet import PruningNet
from sarprune.prune.recalibrate import recalibrated
from sarprune.prune.slicing import slice_model
from sarprune.prune.space import Encoding
from sarprune.prune.trace import trace
from sarprune.prune.verify import verify
from sarprune.prune.widths import Fits, Ladder
from sarprune.runtime.errors import SarpruneError
from sarprune.search.budget import Budget
from sarprune.search.curriculum import Curriculum, caps_for
from sarprune.search.evolution import Candidate, evolve, pareto_front
from sarprune.search.fitness import Fitness
from sarprune.search.latency import Latency
from sarprune.search.limits import Limits
from sarprune.search.race import Entrant, Race, choose_finalists
from sarprune.training.device import place
from sarprune.training.loop import Trainer, train, validate
from sarprune.training.ranks import once
from sarprune.training.task import Task

DEFAULT_MAX_WIDTH = 0.75
CURVE_POINTS = 4


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    """On the CPU, in eval mode."""
    result: dict[str, Any]
    """Its encoding, costs and validation scores, and how they were reached."""
    stage: str


@dataclass(frozen=True)
class Start:
    """A pruned network that has yet to be fine-tuned."""

    network: nn.Module
    encoding: Encoding
    notes: dict[str, Any]


class Workbench:
    """`model` is trained, and its weights are not changed. Work is kept in `folder`, and resumes from it.

    Before anything is trained, the model is traced and the trace is checked.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        settings: Settings | None = None,
        folder: Path | str | None = None,
        overwrite: bool = False,
    ) -> None:
        self.model, self.task, self.overwrite = model, task, overwrite
        self.settings = settings or Settings.of("quick", model="trained")
        self.scratch = None if folder else tempfile.TemporaryDirectory()
        self.run = Run(self.scratch.name if self.scratch else str(folder))
        self.space = trace(model, task.example, task.sizes)
        verify(model, self.space, task.example)
        self.counter = CostCounter(self.space)
        self.known_limits: dict[Budget, Limits] = {}

    @cached_property
    def base_checksum(self) -> int:
        return checksum({name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()})

    @cached_property
    def ranking(self) -> list[Tensor]:
        return once(lambda: rank_channels(self.model, self.space, self.task))

    def limits(self, budget: Budget) -> Limits:
        if budget not in self.known_limits:
            cache, latency = self.run.stage(f"timings-{budget.target}") / "timings.json", None
            if budget.max_latency is not None:
                latency = Latency(self.model, self.counter, self.task.example, budget, cache)
            self.known_limits[budget] = Limits(budget, self.counter, latency)
        return self.known_limits[budget]

    def claim(self, stage: str, *sections: str, outputs: tuple[str, ...] = (), **more: Any) -> None:
        asked = {"base": self.base_checksum, **as_dict(self.settings, "seed", "batch", *sections), **more}
        once(lambda: self.run.claim(stage, asked, self.overwrite, outputs))

    def train_pruningnet(self, focus: Budget | None = None) -> dict[str, Any]:
        """With `focus`, most steps go to networks of that budget, and much wider ones are not covered."""
        settings, limits = self.settings.pruningnet, self.limits(focus) if focus and focus.limits else None
        fitting = (
            min(1.0, limits.uniform_share() * (2.5 if limits.budget.wide else 2))
            if limits
            else DEFAULT_MAX_WIDTH
        )
        self.claim("pruningnet", "pruningnet", outputs=(self.run.pruningnet.name,))
        if self.run.pruningnet.exists() and (result := self.run.result("pruningnet")):
            return result
        started, max_width = time.perf_counter(), settings.max_width or round(fitting, 2)
        caps = caps_for(self.space, max_width)
        net = PruningNet(self.model, self.space, caps, settings.hidden, self.ranking)
        curriculum = Curriculum(self.space, max_width, limits, self.settings.seed)
        trainer = Trainer(
            net,
            self.task,
            settings,
            seed=self.settings.seed + 1,
            before_step=lambda step: net.select(curriculum(step)),
            checkpoint=self.run.stage("pruningnet") / "checkpoint.pt",
        )
        train("Training the PruningNet", trainer)
        header = {"caps": caps, "hidden": settings.hidden, "base": self.base_checksum}
        result = {
            "max_width": max_width,
            "seconds": time.perf_counter() - started,
            "history": trainer.history,
        }
        once(lambda: write_tensors(self.run.pruningnet, net.state_dict(), header))
        once(lambda: self.run.finish("pruningnet", result))
        vars(self).pop("pruningnet", None)
        return result

    @cached_property
    def pruningnet(self) -> PruningNet:
        with reading(self.run.pruningnet) as (state, header):
            if header["base"] != self.base_checksum:
                raise ValueError("it was trained for another base model")
            net = PruningNet(self.model, self.space, tuple(header["caps"]), header["hidden"])
            net.load_state_dict(state)
        return place(net, self.task.device)

    def searchable(self, budget: Budget) -> Ladder:
        """The widths that the PruningNet covers, after training it if there is none."""
        limits = self.limits(budget)
        trained = self.run.pruningnet.exists() and self.run.result("pruningnet")
        max_width = (trained or self.train_pruningnet(budget))["max_width"]
        if budget.limits and (needed := limits.uniform_share()) > max_width + 0.02:
            raise SarpruneError(
                f"This budget pays for {needed:.0%} of the base's widths, but the PruningNet covers only "
                f"{max_width:.0%}. Tighten the budget, or run `sarprune train-pruningnet --max-width "
                f"{min(1.0, needed * 1.5):.2f} --overwrite`."
            )
        return Ladder(self.space, limits.alignment, self.pruningnet.space.widths)

    def stage_name(self, kind: str, budget: Budget) -> str:
        return f"{kind}-{budget.name}" + (f"-seed{self.settings.seed}" if self.settings.seed else "")

    def claim_search(self, stage: str, budget: Budget, *sections: str, **more: Any) -> None:
        trained = read_json(self.run.stage("pruningnet") / "settings.json")["pruningnet"]
        self.claim(
            stage,
            "search",
            *sections,
            budget=budget.limits,
            profile=budget.profile,
            pruningnet=trained,
            **more,
        )

    def candidates(self, stage: str, budget: Budget, pareto: bool = False) -> list[Candidate]:
        limits, ladder = self.limits(budget), self.searchable(budget)
        genetics = limits.genetics

        def express(genome: np.ndarray) -> Encoding | None:
            if pareto:
                shares = genetics.shares(genome) + math.log(ladder.caps.sum() / self.space.widths.sum())
                if limits.fits(encoding := ladder.scaled(genetics.shape(genome), shares)):
                    return encoding
            return limits.express(genome, ladder)

        fitness = Fitness(self.pruningnet, self.task, self.run.stage(stage) / "candidates.jsonl")
        return evolve(
            genetics, express, fitness, limits.main_cost, self.settings.search, self.settings.seed, pareto
        )

    def build(self, entrant: Entrant) -> nn.Module:
        encoding = entrant.encoding
        if entrant.weights == "base":
            return recalibrated(
                slice_model(self.model, self.space, encoding, self.ranking), self.task, encoding.imgsz
            )
        return recalibrated(self.pruningnet.extract(encoding), self.task, encoding.imgsz)

    def race(self, stage: str, encodings: list[Encoding]) -> Start:
        """The encodings race from generated weights, and the best one then races a cut of the base."""
        recipe = replace(self.settings.finetune, steps=self.settings.search.race_steps)
        race = Race(
            self.build, self.task, recipe, self.settings.seed + 2, self.run.stage(stage) / "race.json"
        )
        _ = self.ranking  # Every rank must take part in this, and only some will build a cut.
        best = race.winner([Entrant(encoding, "pruningnet") for encoding in encodings])
        best = race.winner([best, Entrant(best.encoding, "base")])
        return Start(self.build(best), best.encoding, {"weights": best.weights, "race": race.rows()})

    def search_start(self, stage: str, budget: Budget) -> Start:
        limits, ladder, started = self.limits(budget), self.searchable(budget), time.perf_counter()
        candidates = self.candidates(stage, budget)
        seconds = time.perf_counter() - started

        def settled(genome: np.ndarray | None) -> Encoding | None:
            def make(fits: Fits) -> tuple[None, Encoding] | None:
                encoding = ladder.uniform(fits) if genome is None else limits.express(genome, ladder, fits)
                return (None, encoding) if encoding else None

            made = limits.settle(make)
            return made[1] if made else None

        uniform = settled(None)
        finalists = [
            settled(finalist.genome)
            for finalist in choose_finalists(candidates, self.settings.search.finalists)
        ]
        if not (encodings := [encoding for encoding in (*finalists, uniform) if encoding]):
            raise limits.refusal(limits.smallest)
        start = self.race(stage, encodings)
        notes = {
            "uniform_won": start.encoding == uniform,
            "search_seconds": seconds,
            "fitness": [candidate.fitness.values[0] for candidate in candidates],
        }
        return replace(start, notes=start.notes | notes)

    def baseline_start(self, method: str, budget: Budget) -> Start:
        from sarprune.prune.baselines import METHODS, Problem

        limits = self.limits(budget)
        self.claim("baselines", "pruningnet", seed=None)

        def make(fits: Fits) -> tuple[nn.Module, Encoding] | None:
            if limits.ladder.uniform(fits) is None:
                return None
            problem = Problem(
                model=self.model,
                space=self.space,
                task=self.task,
                ladder=limits.ladder,
                fits=fits,
                seed=self.settings.seed,
                sparsity=self.settings.pruningnet,
                folder=self.run.stage("baselines"),
            )
            return METHODS[method](problem)

        if (made := limits.settle(make)) is None:
            raise limits.refusal(limits.ladder.scaled(self.space.full, -math.inf))
        return Start(recalibrated(made[0], self.task, made[1].imgsz), made[1], {})

    def finetuner(self, start: Start, checkpoint: Path | None = None, validations: int = 0) -> Trainer:
        return Trainer(
            start.network,
            self.task,
            self.settings.finetune,
            imgsz=start.encoding.imgsz,
            seed=self.settings.seed + 3,
            teacher=self.model,
            checkpoint=checkpoint,
            validations=validations,
        )

    def label(self, start: Start, method: str, budget: Budget) -> None:
        """Bring a detector's card up to date."""
        if isinstance(network := start.network, Detector):
            network.card = replace(
                network.card,
                imgsz=start.encoding.imgsz,
                pruned_ratio=1 - (1 - network.card.pruned_ratio) * (1 - self.counter.ratio(start.encoding)),
                provenance=network.card.provenance | {"method": method, "budget": budget.limits},
            )

    def complete(self, stage: str, method: str, budget: Budget, begin: Callable[[], Start]) -> Pruned:
        """Fine-tune what `begin` gives, unless the stage has already finished."""
        path, started = self.run.stage(stage) / "model.safetensors", time.perf_counter()
        if not (path.exists() and self.run.result(stage)):
            start, limits = begin(), self.limits(budget)
            before = validate(start.network, self.task, start.encoding.imgsz)
            trainer = self.finetuner(start, self.run.stage(stage) / "checkpoint.pt", CURVE_POINTS)
            train("Fine-tuning", trainer)
            self.label(start, method, budget)
            result = {
                "method": method,
                "budget": budget.limits,
                "encoding": asdict(start.encoding),
                "groups": {group.name: group.width for group in self.space.groups},
                **limits.costs(start.encoding),
                **limits.latency_notes(start.encoding),
                "score_before_finetuning": before,
                "score": trainer.history[-1]["score"],
                "seconds": time.perf_counter() - started,
                "history": trainer.history,
                **start.notes,
            }
            once(lambda: save_model(start.network, path))
            once(lambda: self.run.finish(stage, result))
        return Pruned(self.reopen(path), self.run.result(stage), stage)

    def reopen(self, path: Path) -> nn.Module:
        if isinstance(self.model, Detector):
            return load_model(path)
        return restore_module(copy.deepcopy(self.model).cpu(), path)

    def search(self, budget: Budget) -> Pruned:
        """Evolve encodings under the budget, race the best, and fine-tune the winner."""
        budget.require_limit()
        stage = self.stage_name("search", budget)
        self.searchable(budget)
        self.claim_search(stage, budget, "finetune")
        return self.complete(stage, "search", budget, lambda: self.search_start(stage, budget))

    def prune(self, method: str, budget: Budget) -> Pruned:
        """Prune by a baseline method, and fine-tune as `search` does."""
        from sarprune.prune.baselines import METHODS

        if method not in METHODS:
            raise SarpruneError(f"There is no method {method!r}. Choose from: {', '.join(METHODS)}.")
        budget.require_limit()
        stage = self.stage_name(method, budget)
        self.limits(budget)
        self.claim(stage, "finetune", budget=budget.limits, profile=budget.profile)
        return self.complete(stage, method, budget, lambda: self.baseline_start(method, budget))

    def pareto(self, budget: Budget) -> dict[str, Any]:
        """The front of fitness against cost, up to the budget. Its `points` are for `finetune_point`."""
        stage, limits = self.stage_name("pareto", budget), self.limits(budget)
        self.searchable(budget)
        self.claim_search(stage, budget)
        if not self.run.result(stage):
            candidates = self.candidates(stage, budget, pareto=True)
            points = [
                {
                    "point": index,
                    "fitness": c.fitness.values[0],
                    **limits.costs(c.encoding),
                    "encoding": asdict(c.encoding),
                }
                for index, c in enumerate(pareto_front(candidates))
            ]
            result = {
                "cost": limits.main_cost_name,
                "estimated": bool(limits.latency and limits.latency.table.estimated),
                "points": points,
                "candidates": [candidate.fitness.values for candidate in candidates],
            }
            once(lambda: self.run.finish(stage, result))
        return self.run.result(stage)

    def finetune_point(self, budget: Budget, point: int) -> Pruned:
        points = self.pareto(budget)["points"]
        if not 0 <= point < len(points):
            raise SarpruneError(
                f"The front has no point {point}. Choose --point from 0 to {len(points) - 1}."
            )
        stage, encoding = self.stage_name(f"point{point}", budget), points[point]["encoding"]
        self.claim_search(stage, budget, "finetune", encoding=encoding)
        return self.complete(
            stage, "pareto", budget, lambda: self.race(stage, [Encoding.from_dict(encoding)])
        )
