import re

import numpy as np
import pytest
import torch

from sarprune import Budget, SarpruneError, Settings
from sarprune.pipeline.base_model import base_model
from sarprune.prune.cost import CostCounter, count_params
from sarprune.prune.pruningnet import PruningNet
from sarprune.prune.trace import trace
from sarprune.prune.verify import random_encoding
from sarprune.search import latency
from sarprune.search.budget import parse_count
from sarprune.search.evolution import SearchSettings, evolve, pareto_front
from sarprune.search.fitness import Fitness
from sarprune.search.fronts import cheapest_that_holds, spread_points
from sarprune.search.genome import Centre
from sarprune.search.latency import typical_ms
from sarprune.search.limits import Limits
from sarprune.search.race import choose_finalists
from sarprune.work_folder import WorkFolder


def example(imgsz):
    return torch.rand(1, 1, imgsz, imgsz)


@pytest.fixture(scope="module")
def counter(new_detector):
    return CostCounter(trace(new_detector(width=0.25), example, [96, 64]))


def search(limits, fitness, seed=0, pareto=False, **settings):
    def encoding_of(genome):
        return limits.encoding_of(genome, limits.allowed)

    settings = SearchSettings(candidates=200, population=20, **settings)
    return evolve(limits.genomes, encoding_of, fitness, limits.main_cost, settings, seed, pareto)


@pytest.mark.parametrize("preset", ["demo", "quick", "full"])
@pytest.mark.parametrize("family", ["improved-yolov3", "lmsd-yolo"])
def test_every_preset_leaves_room_to_search(preset, family, scenes):
    model = base_model(Settings.of(preset, model=family), scenes)
    if family == "improved-yolov3":
        low, high = {"demo": (1e6, 2e6), "quick": (3.9e6, 6e6), "full": (62e6, 66e6)}[preset]
        assert low <= count_params(model) <= high
    counter = CostCounter(trace(model, example, [64]))
    for ratio in (0.5, 0.8):
        limits, rng = Limits(Budget(ratio=ratio), counter, structure="off"), np.random.default_rng(0)
        uniform = limits.allowed.uniform(limits.fits)
        encodings = {limits.encoding_of(limits.genomes.random(rng), limits.allowed) for _ in range(20)}
        assert len(encodings) == 20
        assert ratio <= counter.ratio(uniform) < ratio + 0.02
        for encoding in encodings:
            assert counter.ratio(encoding) >= ratio and counter.macs(encoding) <= counter.macs(uniform)
            assert all(encoding.blocks) and not encoding.early_stride
            assert typical_ms(counter, encoding) <= typical_ms(counter, uniform)


def test_a_ratio_cuts_parts_for_speed_and_leaves_the_baselines_alone(counter):
    limits, baseline = (Limits(Budget(ratio=0.8), counter, structure=each) for each in ("parts", None))
    uniform, rng = baseline.allowed.uniform(baseline.fits), np.random.default_rng(0)
    assert counter.ratio(uniform) < 0.82
    encodings = list(
        filter(None, (limits.encoding_of(limits.genomes.random(rng), limits.allowed) for _ in range(40)))
    )
    assert len({encoding.blocks for encoding in encodings}) > 20
    assert {encoding.imgsz for encoding in encodings} == {96, 64} and uniform.imgsz == 96
    for encoding in encodings:
        assert counter.ratio(encoding) >= 0.8
        assert 1.5 * typical_ms(counter, encoding) < typical_ms(counter, uniform)


def test_evolution_is_seeded_keeps_its_budget_and_beats_random_search(counter):
    limits = Limits(Budget(max_params=1e5), counter)
    hidden = limits.encoding_of(limits.genomes.random(np.random.default_rng(99)), limits.allowed)
    scored = []

    def closeness(encodings):
        scored.extend(encodings)
        return [-np.abs(np.log(np.divide(encoding.widths, hidden.widths))).mean() for encoding in encodings]

    evolved = search(limits, closeness)
    assert len(scored) == len(set(scored)) == 200
    assert max(map(counter.params, scored)) <= 1e5
    assert all(len({getattr(e, gene) for e in scored}) > 1 for gene in ("blocks", "imgsz", "early_stride"))
    assert [c.encoding for c in search(limits, closeness)] == [c.encoding for c in evolved]
    best, random_best = (
        max(c.fitness.values[0] for c in each)
        for each in (evolved, search(limits, closeness, strategy="random"))
    )
    assert best > random_best


def test_finalists_differ_in_heads_or_input(counter):
    limits, space = Limits(Budget(max_params=1e5), counter), counter.space
    candidates = search(limits, lambda encodings: [sum(encoding.blocks) for encoding in encodings])
    finalists = [candidate.encoding for candidate in choose_finalists(candidates, space, 5)]
    assert sum(finalists[0].blocks) == max(sum(candidate.encoding.blocks) for candidate in candidates)
    assert len({(space.lost_outputs(each), each.imgsz, each.early_stride) for each in finalists}) == 5


def test_each_count_of_heads_is_drawn_as_often_and_has_a_code_of_its_own(counter, new_detector):
    genomes, space, rng = Limits(Budget(), counter).genomes, counter.space, np.random.default_rng(0)
    shapes = [genomes.shape(genomes.random(rng)) for _ in range(600)]
    lost = list(map(space.lost_outputs, shapes))
    assert np.bincount(lost) == pytest.approx([200] * 3, abs=40)
    net = PruningNet(new_detector(width=0.25), space, space.full.widths, hidden=2)
    codes = {(count, *net.features(shape)[0, -2:]) for count, shape in zip(lost, shapes, strict=True)}
    assert len(codes) == len({code[1:] for code in codes}) == 3


@pytest.mark.parametrize("first_good, found", [(0, 0), (5, 5), (11, 11), (12, None)])
def test_a_few_trials_find_the_cheapest_point_that_holds(first_good, found):
    costs, tried = np.geomspace(1, 30, 12), []
    assert cheapest_that_holds(costs, lambda point: tried.append(point) or point >= first_good) == found
    assert len(set(tried)) == len(tried) <= 4
    assert spread_points(costs, 3) in ([2, 5, 9], [2, 6, 9]) and spread_points(costs, 0) == []


def test_budgets_that_give_other_networks_have_other_names():
    budgets = [Budget(max_macs=1e6), Budget(max_macs=1e6, target="tx2"), Budget(max_params=1e6)]
    assert [budget.name for budget in budgets] == ["macs1M-cpu", "macs1M-tx2", "params1M"]


def test_the_front_holds_only_candidates_that_nothing_beats(counter):
    limits = Limits(Budget(max_macs=2e7), counter)
    candidates = search(limits, lambda encodings: [counter.params(e) for e in encodings], pareto=True)
    values = {candidate.fitness.values for candidate in candidates}
    unbeaten = {a for a in values if not any(b != a and b[0] >= a[0] and b[1] <= a[1] for b in values)}
    assert {candidate.fitness.values for candidate in pareto_front(candidates)} == unbeaten


@pytest.mark.parametrize("name, value", [("ratio", 0.999), ("max_macs", 10), ("max_params", 10)])
def test_an_impossible_budget_names_one_that_can_be_met(counter, name, value):
    with pytest.raises(SarpruneError, match="tightest") as refusal:
        Limits(Budget(**{name: value}), counter)
    offered = parse_count(re.search(r"(\S+)\.$", str(refusal.value))[1])
    limits = Limits(Budget(**{name: offered}), counter)
    assert limits.fits(limits.smallest)
    with pytest.raises(SarpruneError):
        Limits(Budget(**{name: offered + 0.002 if name == "ratio" else offered * 0.99}), counter)


def test_the_tightest_budget_is_met_however_far_steering_has_gone(counter):
    smallest = Limits(Budget(max_params=1e5), counter).smallest
    limits = Limits(Budget(max_params=counter.params(smallest)), counter)
    shares = 6.0 * (np.arange(len(smallest.widths)) % 5 == 0)
    limits = limits.around(Centre(shares, np.ones(len(smallest.blocks), bool)))
    assert limits.encoding_of(limits.genomes.central(0), limits.allowed) == smallest


def test_finalists_are_refitted_until_the_clock_agrees(counter, new_detector, tmp_path, monkeypatch):
    table = latency.latency_model("tx2")
    monkeypatch.setattr(latency, "latency_model", lambda *_: table)
    monkeypatch.setattr(latency.Latency, "measure_ms", lambda self, e: 1.2 * self.terms(e).sum())
    timer = latency.Latency(
        new_detector(width=0.25), counter, example, Budget(max_latency=1), WorkFolder(tmp_path)
    )
    budget_ms = 0.9 * timer.measure_ms(counter.space.full)
    limits = Limits(Budget(max_latency=budget_ms), counter, timer)
    assert timer.factors == pytest.approx([1.2, 1.2])

    timer.factors = np.array([1.0, 1.0])
    assert timer.measure_ms(limits.allowed.uniform(limits.fits)) > budget_ms
    encoding = limits.fit_by_timing(limits.allowed.uniform)
    assert 0.9 * budget_ms < timer.measure_ms(encoding) <= budget_ms
    assert all(width % limits.alignment == 0 or width in (4, 8) for width in encoding.widths)


@pytest.mark.parametrize("family", ["improved-yolov3", "lmsd-yolo"])
def test_only_a_budget_for_speed_passes_over_networks_that_spend_it_between_their_layers(family, scenes):
    counter = CostCounter(trace(base_model(Settings.of("quick", model=family), scenes), example, [320]))
    fast, small = (Limits(budget, counter) for budget in (Budget(ratio=0.8), Budget(max_params=2e5)))
    rng = np.random.default_rng(0)
    genomes = [fast.genomes.random(rng) for _ in range(40)]
    fitted = filter(None, (fast.widest(genome, fast.allowed, fast.fits) for genome in genomes))
    ranked = sorted(fitted, key=fast.operator_share)
    assert fast.lean_enough(ranked[0]) and not fast.lean_enough(ranked[-1])
    assert fast.lean_enough(counter.space.full) and fast.lean_enough(fast.smallest)
    assert all(map(small.lean_enough, ranked))


def test_scores_survive_a_kill_and_are_not_computed_again(new_detector, task_for, tmp_path, monkeypatch):
    model = new_detector()
    task, log = task_for(model), tmp_path / "candidates.jsonl"
    space = trace(model, example, [64])
    net = PruningNet(model, space, space.full.widths, hidden=0)
    encodings = [random_encoding(space, np.random.default_rng(seed)) for seed in range(3)]
    calls = []
    monkeypatch.setattr(task, "score", lambda *_: calls.append(1) or torch.tensor(len(calls)))
    assert Fitness(net, task, WorkFolder(tmp_path))([*encodings, encodings[0]]) == [1, 2, 3, 1]
    log.write_text(log.read_text()[:-20])
    assert Fitness(net, task, WorkFolder(tmp_path))(encodings) == [1, 2, 4]
    assert Fitness(net, task, WorkFolder(tmp_path))(encodings) == [1, 2, 4]
