"""Every method on both detectors."""

import copy
from dataclasses import replace

import pytest
import torch

from sarprune.data.simulate import simulate
from sarprune.prune.baselines import METHODS, Problem, slimming, thinet
from sarprune.prune.cost import CostCounter, count_macs, count_params
from sarprune.prune.recalibrate import recalibrated
from sarprune.prune.trace import trace
from sarprune.prune.widths import Ladder
from sarprune.runtime.errors import SarpruneError
from sarprune.search.budget import Budget
from sarprune.search.limits import Limits
from sarprune.training.detection import DetectionTask
from sarprune.training.recipe import Recipe
from tests.detectors.models import small_detector

FAMILIES = ("improved-yolov3", "lmsd-yolo")


@pytest.fixture(
    scope="module",
    params=[(name, "cpu") for name in FAMILIES]
    + [pytest.param((name, "cuda"), marks=pytest.mark.gpu) for name in FAMILIES],
    ids="-".join,
)
def unlimited(request, tmp_path_factory):
    name, device = request.param
    folder = tmp_path_factory.mktemp("baselines")
    samples = simulate(folder / "data", train=8, test=0, size=64).split("train")
    model = small_detector(name, width=0.125 if name == "improved-yolov3" else 0.25)
    task = DetectionTask(model, samples, samples, batch=4, device=torch.device(device))
    space = trace(recalibrated(model, task, 64), task.example, [64])
    return Problem(
        model=model,
        space=space,
        task=task,
        ladder=Ladder(space),
        fits=lambda _: True,
        sparsity=Recipe(steps=5),
        folder=folder,
    )


def at_ratio(problem, ratio):
    return replace(problem, fits=Limits(Budget(ratio=ratio), CostCounter(problem.space)).fits)


@pytest.mark.parametrize("ratio", [0.5, 0.8])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_uses_its_budget_and_leaves_the_base_alone(unlimited, method, ratio):
    problem, counter = at_ratio(unlimited, ratio), CostCounter(unlimited.space)
    before = copy.deepcopy(problem.model.state_dict())
    network, encoding = METHODS[method](problem)

    assert problem.fits(encoding) and counter.ratio(encoding) >= ratio and all(encoding.blocks)
    assert counter.ratio(encoding) < ratio + 0.02 or counter.macs(encoding) > 0.85 * counter.macs(
        problem.uniform()
    )
    assert all(
        w in (*problem.ladder.rungs, cap) for w, cap in zip(encoding.widths, problem.ladder.caps, strict=True)
    )
    assert all(
        ours >= 0.4 * even for ours, even in zip(encoding.widths, problem.uniform().widths, strict=True)
    )
    torch.testing.assert_close(problem.model.state_dict(), before, atol=0, rtol=0)

    image = problem.task.example(64).to(problem.task.device)
    assert (count_params(network), count_macs(network, image)) == (
        counter.params(encoding),
        counter.macs(encoding),
    )
    assert all(raw.isfinite().all() for raw in recalibrated(network, problem.task, 64)(image))


@pytest.mark.parametrize(
    ("method", "module", "work"), [("ns", slimming, "train_sparse"), ("thinet", thinet, "measure_grams")]
)
def test_the_folder_spares_a_second_run_the_slow_part(unlimited, method, module, work, monkeypatch):
    first, _ = METHODS[method](at_ratio(unlimited, 0.5))
    monkeypatch.delattr(module, work)
    second, _ = METHODS[method](at_ratio(unlimited, 0.5))
    torch.testing.assert_close(next(first.parameters()), next(second.parameters()))
    assert not list(unlimited.folder.glob("*.pt"))


def test_kept_work_is_not_used_for_other_weights_or_settings(unlimited):
    other = unlimited.working_copy()
    next(other.parameters()).data += 1
    asked = [(unlimited, 1), (unlimited, 1), (unlimited, 2), (replace(unlimited, model=other), 1)]
    results = [
        problem.cached("probe", settings, lambda _, call=call: {"call": torch.tensor(call)})["call"]
        for call, (problem, settings) in enumerate(asked)
    ]
    assert results == [0, 0, 2, 3]


def test_an_impossible_budget_is_refused(unlimited):
    with pytest.raises(SarpruneError, match="No network"):
        METHODS["uniform"](replace(unlimited, fits=lambda _: False))
