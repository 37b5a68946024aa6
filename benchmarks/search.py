"""Does the search beat the baselines? Every arm gets the same fine-tuning and distillation.

    python benchmarks/search.py --data SSDD                  # every step, in order
    python benchmarks/search.py --data SSDD params latency   # some, after `prepare`

Finished arms are skipped. Steps after `prepare` have their own files, and may run at the same time.
The base is the half-width improved YOLOv3 of search.toml. Choices between arms use validation scores only.
"""

import argparse
import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from records import RESULTS, command_line, hardware, read_rows, record

from sarprune import Budget, Options, Workbench
from sarprune.deploy.evaluate import evaluate
from sarprune.deploy.predictor import torch_predictor
from sarprune.deploy.targets import get_target
from sarprune.pipeline.finetuning import finetuner, update_card
from sarprune.pipeline.job import Job
from sarprune.pipeline.run import Run
from sarprune.pipeline.starts import Start, build, by_baseline, by_search, new_race
from sarprune.prune.space import Encoding
from sarprune.prune.widths import Ladder
from sarprune.search.fitness import Fitness
from sarprune.search.race import Entrant
from sarprune.training.loop import train, validate

BASELINES = ("uniform", "ns", "thinet", "lamp")
SEEDS = (0, 1, 2)
SIDE_BY_SIDE = 8
MAX_PARAMS = 50e3
LATENCY_SHARE = 0.07
"""The latency budget is 1.25 times the uniform network's latency at this share of the base's widths."""
RANKED_CANDIDATES = 12

Arm = Callable[[], tuple[Workbench, Start]]


def varied(bench: Workbench, seed: int = 0, **sections: dict[str, Any]) -> Workbench:
    other = copy.copy(bench)
    changes = {name: replace(getattr(bench.settings, name), **fields) for name, fields in sections.items()}
    other.settings = replace(bench.settings, seed=seed, **changes)
    return other


def apart(bench: Workbench, folder: str, **sections: dict[str, Any]) -> Workbench:
    """The same bench with a PruningNet of its own."""
    other = varied(bench, **sections)
    other.run = Run(bench.run.path / folder)
    vars(other).pop("pruningnet", None)
    other.train_pruningnet()
    return other


def unsteered(bench: Workbench, budget: Budget) -> tuple[Workbench, Start]:
    """The steering steps go to the PruningNet's own training."""
    steps = bench.settings.pruningnet.steps + bench.settings.search.steering_steps
    return searched(
        apart(bench, "unsteered", pruningnet={"steps": steps}, search={"steering_steps": 0}), budget
    )


def finetune(job: Job, arms: dict[str, Arm], budget: Budget, path: Path) -> dict[str, Any]:
    waiting, limits = [name for name in arms if name not in read_rows(path)], job.workbench.limits(budget)
    for first in range(0, len(waiting), SIDE_BY_SIDE):
        starts = {name: arms[name]() for name in waiting[first : first + SIDE_BY_SIDE]}
        trainers = [finetuner(bench, start) for bench, start in starts.values()]
        train(", ".join(starts), *trainers)
        for name, (bench, start) in starts.items():
            update_card(bench, start, name, budget)
            scores = evaluate(torch_predictor(start.network, str(job.device)), job.dataset, "test")
            row = {
                "val_ap": validate(start.network, job.task, start.encoding.imgsz),
                **{key: scores[key] for key in ("ap50", "ap")},
                **limits.costs(start.encoding),
                **limits.latency_notes(start.encoding),
                "hardware": hardware(job.device.type),
                "steps": bench.settings.finetune.steps,
                "encoding": asdict(start.encoding),
                **{key: value for key, value in start.notes.items() if key != "fitness"},
            }
            record(path, name, row)
            print(
                path.stem, name, {key: round(row[key], 4) for key in ("val_ap", "params", "macs")}, flush=True
            )
    return read_rows(path)


def searched(bench: Workbench, budget: Budget) -> tuple[Workbench, Start]:
    stage = bench.stage_name(bench.settings.search.strategy, budget)
    bench.claim_search(stage, budget)
    return bench, by_search(bench, stage, budget)


def baseline(bench: Workbench, method: str, budget: Budget) -> tuple[Workbench, Start]:
    return bench, by_baseline(bench, method, budget)


def cut(bench: Workbench, encoding: Encoding, **notes: Any) -> tuple[Workbench, Start]:
    return bench, Start(build(bench, Entrant(encoding, "base")), encoding, notes)


def winners_shape(bench: Workbench, budget: Budget) -> tuple[Workbench, Start]:
    """The search's winner without the PruningNet's weights, and so with no more training than `uniform`."""
    return cut(bench, searched(bench, budget)[1].encoding)


def hand_tuned(bench: Workbench, budget: Budget) -> tuple[Workbench, Start]:
    """Uniform widths, with the depth, input size and stem that win a race over a small grid."""
    limits, grid = bench.limits(budget), []

    for depth, imgsz, early in itertools.product((0, 1, 2), bench.task.sizes[::2], limits.genetics.stems):
        blocks = tuple(place < depth for _, place, _ in limits.genetics.places)
        shape = replace(bench.space.full, blocks=blocks, imgsz=imgsz, early_stride=early)
        if encoding := limits.settle(partial(limits.ladder.uniform, shape=shape)):
            grid.append(Entrant(encoding, "base"))
    race = new_race(bench, f"grid-{budget.name}")
    return cut(bench, race.winner(grid).encoding, race=race.rows())


def compare(job: Job, budget: Budget, path: Path) -> None:
    bench, settings = job.workbench, job.settings
    arms: dict[str, Arm] = {f"{method}-0": partial(baseline, bench, method, budget) for method in BASELINES}
    arms |= {f"search-{seed}": partial(searched, varied(bench, seed), budget) for seed in SEEDS}
    arms["random-0"] = partial(searched, varied(bench, search={"strategy": "random"}), budget)
    arms["unsteered-0"] = partial(unsteered, bench, budget)
    arms["shape-0"] = partial(winners_shape, bench, budget)
    rows = finetune(job, arms, budget, path)

    rival = max(BASELINES, key=lambda method: rows[f"{method}-0"]["val_ap"])
    arms = {f"{rival}-{seed}": partial(baseline, varied(bench, seed), rival, budget) for seed in SEEDS}
    # Scoring a candidate is counted as one training step.
    search = settings.search
    extra = settings.pruningnet.steps + search.steering_steps + search.candidates
    extra += (search.finalists + 2) * search.race_steps
    longer = varied(bench, finetune={"steps": settings.finetune.steps + extra})
    arms["long-uniform-0"] = partial(baseline, longer, "uniform", budget)
    if budget.wide:
        arms["hand-tuned-0"] = partial(hand_tuned, bench, budget)
    finetune(job, arms, budget, path)


def rank(job: Job, path: Path) -> None:
    """Random candidates of one budget: their fitness, and their AP from a cut of the base, twice."""
    bench, budget, rng = job.workbench, Budget(max_params=MAX_PARAMS), np.random.default_rng(1234)
    limits, ladder = bench.limits(budget), bench.searchable(budget)
    encodings = [limits.express(limits.genetics.random(rng), ladder) for _ in range(RANKED_CANDIDATES)]
    sharing = apart(bench, "sharing", pruningnet={"hidden": 0})
    fitness, shared = (Fitness(each.pruningnet, job.task)(encodings) for each in (bench, sharing))
    arms: dict[str, Arm] = {
        f"{index}-{seed}": partial(
            cut, varied(bench, seed), encoding, pruningnet=fitness[index], sharing=shared[index]
        )
        for seed in SEEDS[:2]
        for index, encoding in enumerate(encodings)
    }
    finetune(job, arms, budget, path)


def latency_budget(bench: Workbench) -> Budget:
    reference = Ladder(bench.space, get_target("cpu").alignment).scaled(
        bench.space.full, math.log(LATENCY_SHARE)
    )
    return Budget(max_latency=round(bench.latency(Budget()).measure_ms(reference) * 1.25, 2))


def latency_error(bench: Workbench) -> dict[str, Any]:
    """The calibrated latency model against the clock, on random encodings that it was not fitted to."""
    limits, rng = bench.limits(latency_budget(bench)), np.random.default_rng(4321)
    assert limits.latency is not None
    encodings = [
        limits.express(limits.genetics.random(rng), limits.ladder) for _ in range(2 * RANKED_CANDIDATES)
    ]
    errors = [abs(limits.latency.predict_ms(e) / limits.latency.measure_ms(e) - 1) for e in encodings if e]
    return {"encodings": len(errors), "median": float(np.median(errors)), "worst": max(errors)}


def main() -> None:
    steps = ["prepare", "params", "latency", "ratio", "rank", "clock"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", default=steps, help=", ".join(steps))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_suffix(".toml"))
    parser.add_argument("--run", type=Path, default=Path("runs/search"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    job = Job(Options(run=options.run, data=options.data, config=options.config))
    job.claim_detector(overwrite=False)
    base = job.train_detector()
    for step in options.steps:
        path, bench = options.out / f"{options.config.stem}-{step}.json", job.workbench
        if step == "prepare":
            bench.train_pruningnet()
            by_baseline(bench, "ns", Budget(ratio=0.8))
            setup = {
                "hardware": hardware(job.device.type),
                "command": command_line(),
                "settings": asdict(job.settings),
            }
            record(path, "base", base | setup | {"val_ap": job.run.result("train")["history"][-1]["score"]})
        elif step == "clock":
            record(path, "latency_error", latency_error(bench))
        elif step == "rank":
            rank(job, path)
        else:
            budgets = {"params": Budget(max_params=MAX_PARAMS), "ratio": Budget(ratio=0.8)}
            budget = budgets.get(step) or latency_budget(bench)
            record(path, "budget", budget.limits)
            compare(job, budget, path)


if __name__ == "__main__":
    main()
