"""The search against the baselines, each of which trains for the search's whole time.

    sarprune train --data SSDD --run runs/ssdd
    python benchmarks/search.py runs/ssdd search uniform thinet --ratio 0.8
    python benchmarks/search.py runs/ssdd search grid --max-latency 0.5 --seed 1

The search's time is its PruningNet's, its own and its fine-tuning's, with seed 0, so that arm comes first.
Keep the machine's load even. A finished arm is skipped. Each call times all the arms again, in turns.
"""

import argparse
import copy
import itertools
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from records import RESULTS, command_line, hardware, read_rows, record, timed_in_turns

from sarprune import Budget, Options, Workbench, load_model
from sarprune.deploy.evaluate import evaluate
from sarprune.deploy.export import example_input
from sarprune.deploy.latency.timing import deployed
from sarprune.deploy.predictor import torch_predictor
from sarprune.pipeline.job import Job
from sarprune.pipeline.pruned import Pruned
from sarprune.pipeline.run import Run
from sarprune.prune.baselines import METHODS
from sarprune.prune.recalibrate import recalibrated
from sarprune.prune.slicing import slice_model
from sarprune.search.baseline import select_by_baseline
from sarprune.search.limits import Limits
from sarprune.search.race import race
from sarprune.search.selection import Selection
from sarprune.training.loop import Trainer, train
from sarprune.training.recipe import Recipe
from sarprune.work_folder import WorkFolder

SEARCHES = {"search": {}, "random": {"strategy": "random"}, "steered": {"steering_steps": 300}}
PROBE_STEPS = 80


def varied(workbench: Workbench, **sections: dict[str, Any]) -> Workbench:
    other, settings = copy.copy(workbench), workbench.settings
    changes = {name: replace(getattr(settings, name), **fields) for name, fields in sections.items()}
    other.settings = replace(settings, **changes)
    return other


def searched(workbench: Workbench, arm: str, budget: Budget) -> tuple[Pruned, float]:
    """With the seconds that it took. All seeds share the run's PruningNet."""
    other = varied(workbench, search=SEARCHES[arm])
    stage, search = other.begin_search("search", budget, other.key("search", "finetune"), method=arm)
    pruned = other.finetuned(stage, arm, budget, search.best_network)
    return pruned, pruned.result["seconds"] + workbench.run.result("pruningnet")["seconds"]


def steps_in(seconds: float, workbench: Workbench, trial: Selection, taught: bool) -> int:
    """How many steps of the network fit."""
    base, recipe = workbench.base, replace(workbench.settings.finetune, steps=PROBE_STEPS)
    network, imgsz = copy.deepcopy(trial.network), trial.encoding.imgsz
    trainer = Trainer(network, base.task, recipe, imgsz=imgsz, teacher=base.model if taught else None)
    trainer.advance()
    started = time.perf_counter()
    train("Timing steps", trainer)
    return round(seconds * (PROBE_STEPS - 1) / (time.perf_counter() - started))


def hand_tuned(workbench: Workbench, budget: Budget) -> Selection:
    """Uniform widths, with the depth, input size and stem that win a race over a small grid."""
    base, limits, networks = workbench.base, workbench.limits(budget, baseline=True), {}
    blocks, stems = base.space.blocks, {early for _, early in base.space.views}
    for depth, imgsz, early in itertools.product((0, 1, 2), base.task.sizes, stems):
        # A stage's residual blocks are numbered from 1.
        stays = [block.kind != "residual" or int(block.name.rpartition(".")[2]) <= depth for block in blocks]
        shape = replace(base.space.full, blocks=tuple(stays), imgsz=imgsz, early_stride=early)
        if encoding := limits.fit_by_timing(partial(limits.allowed.uniform, shape=shape)):
            cut = slice_model(base.model, base.space, encoding, base.ranking)
            networks[encoding] = recalibrated(cut, base.task, imgsz)
    recipe = replace(workbench.settings.finetune, steps=workbench.settings.search.race_steps)
    winner = race(networks, base.task, recipe, workbench.settings.seed)[0]
    return Selection(networks[winner], winner)


def selected(workbench: Workbench, arm: str, budget: Budget, folder: Path) -> Selection:
    """Network Slimming's sparsity training takes as long as the PruningNet's did."""
    if arm == "grid":
        return hand_tuned(workbench, budget)
    base, seconds = workbench.base, workbench.run.result("pruningnet")["seconds"]
    steps = steps_in(seconds, workbench, Selection(base.model, base.space.full), False) if arm == "ns" else 1
    return select_by_baseline(
        arm,
        base,
        workbench.limits(budget, baseline=True),
        sparsity=Recipe(steps=steps, lr=workbench.settings.pruningnet.lr),
        seed=workbench.settings.seed,
        folder=WorkFolder(folder),
    )


def baseline(workbench: Workbench, arm: str, budget: Budget, seconds: float) -> tuple[Pruned, float]:
    """Fine-tuned for what is left of `seconds` once it has chosen a network."""
    seed, started = workbench.settings.seed, time.perf_counter()
    folder = workbench.run.path / "equal-time" / f"{arm}-{budget.name}-{seed}"
    if arm == "grid" and budget.max_latency:
        # With its depth and input size, the grid reaches latencies that a baseline's limits refuse.
        workbench = copy.copy(workbench)
        limits = Limits(budget, workbench.base.counter, workbench.latency(budget), "blocks")
        workbench.known_limits = {(budget, True): limits}
    chosen = selected(workbench, arm, budget, folder / "selection")
    choosing = time.perf_counter() - started
    longer = varied(workbench, finetune={"steps": steps_in(seconds - choosing, workbench, chosen, True)})
    longer.run, longer.overwrite = Run(folder / "run"), True
    with longer.run.locked():
        stage = longer.begin("baseline", budget, longer.key("finetune"), method=arm)
        pruned = longer.finetuned(stage, arm, budget, lambda: chosen)
    return replace(pruned, stage=str(stage.path.resolve())), choosing + pruned.result["seconds"]


def row_of(job: Job, pruned: Pruned, seconds: float) -> dict[str, Any]:
    scores, result = (
        evaluate(torch_predictor(pruned.model, str(job.device)), job.dataset, "test"),
        pruned.result,
    )
    return {
        "file": str((job.run.path / "stages" / pruned.stage / "model.safetensors").relative_to(job.run.path)),
        "seconds": seconds,
        "steps": result["history"][-1]["step"],
        "val_ap": result["score"],
        "fitness": max(result.get("fitness", []), default=None),
        **{key: scores[key] for key in ("ap50", "ap")},
        **{key: result[key] for key in ("params", "macs")},
        "hardware": hardware(job.device.type),
        "command": command_line(),
    }


def time_arms(run: Run, path: Path) -> None:
    rows, calls = read_rows(path), {}
    for name, row in rows.items():
        if (run.path / row["file"]).exists():
            model = load_model(run.path / row["file"])
            example = example_input(model.card)
            calls[name] = deployed(model, example, "cpu").alone(example.numpy())
    for name, ms in timed_in_turns(calls).items():
        record(path, name, rows[name] | {"ms": ms})
        print(name, {key: rows[name][key] for key in ("steps", "seconds", "val_ap", "ap")}, f"{ms:.3f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="a run folder with a trained base")
    parser.add_argument("arms", nargs="+", choices=[*SEARCHES, *METHODS, "grid"])
    parser.add_argument("--ratio", type=float)
    parser.add_argument("--max-latency", type=float)
    parser.add_argument(
        "--equal-to", help="the budget of the search whose time a baseline gets, like latency0.5-cpu"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    job = Job(Options(run=options.run.resolve(), seed=options.seed))
    budget = Budget(ratio=options.ratio, max_latency=options.max_latency)
    path = options.out / f"search-{job.dataset.root.name.lower()}.json"
    for arm in options.arms:
        if (name := f"{budget.name} {arm} {options.seed}") in read_rows(path):
            continue
        if arm in SEARCHES:
            with job.run.locked():
                outcome = searched(job.workbench, arm, budget)
        else:
            seconds = read_rows(path)[f"{options.equal_to or budget.name} search 0"]["seconds"]
            outcome = baseline(job.workbench, arm, budget, seconds)
        record(path, name, row_of(job, *outcome))
    time_arms(job.run, path)


if __name__ == "__main__":
    main()
