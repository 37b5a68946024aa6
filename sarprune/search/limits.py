"""A budget applied to one channel space."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from sarprune.deploy.targets import get_target
from sarprune.prune.cost import CostCounter
from sarprune.prune.space import Encoding
from sarprune.prune.widths import AllowedWidths, Fits
from sarprune.runtime.errors import SarpruneError
from sarprune.search.budget import Budget, format_count
from sarprune.search.genome import Centre, GenomeSpace
from sarprune.search.latency import TYPICAL_CPU, Latency, latency_terms, timing_machine, typical_ms
from sarprune.search.records import CostName, Costs, Structure, TargetLatency

CALIBRATION_NETWORKS = 6
TIMING_ROUNDS = 5
TIMING_BAND = (0.92, 0.99)
"""The share of a latency budget that a finalist should use. The rest allows for noise in the next timing."""
RATIO_ALIGNMENT = 16
RATIO_SAVING = 0.475
"""Times the ratio, the share of uniform narrowing's latency that dropping parts must save: 38% at 0.8."""
OPERATOR_SLACK = 1.25
"""Times the base's, the share of a candidate's latency that the operators between its layers may take."""


class Limits:
    """`structure` is the search's setting of that name. A baseline has None, and is not hurried."""

    def __init__(
        self,
        budget: Budget,
        counter: CostCounter,
        latency: Latency | None = None,
        structure: Structure | None = "parts",
    ) -> None:
        self.budget, self.counter, self.latency, self.space = budget, counter, latency, counter.space
        cuts_parts = structure == "parts" and any(block.kind != "residual" for block in self.space.blocks)
        changes_shape = cuts_parts if budget.ratio_alone else structure in ("parts", "blocks")
        self.genomes = GenomeSpace(self.space, changes_shape)
        target = get_target(budget.target)
        self.alignment = target.alignment if budget.for_speed else None
        self.max_macs, self.max_typical_ms = budget.max_macs or math.inf, math.inf
        ratio, allowed = budget.ratio or 0, AllowedWidths(self.space, self.alignment)
        if ratio and (even := allowed.uniform(lambda encoding: counter.ratio(encoding) >= ratio)):
            self.max_macs = min(self.max_macs, counter.macs(even))
            self.max_typical_ms = typical_ms(counter, even) if structure else math.inf
            if cuts_parts and budget.ratio_alone:
                self.aim_for_speed(self.max_typical_ms * (1 - RATIO_SAVING * ratio))
        self.allowed = AllowedWidths(self.space, self.alignment)
        self.smallest = self.smallest_of(self.allowed)
        self.max_operator_share = 1.0
        if cuts_parts and (latency or budget.ratio_alone):
            shares = map(self.operator_share, (self.space.full, self.smallest))
            self.max_operator_share = OPERATOR_SLACK * max(shares)
        if latency and latency.measurable:
            rng = np.random.default_rng(0)
            # Most random structures are lean. The base's own has the most operators between its layers.
            genomes = [
                self.genomes.central(),
                *(self.genomes.random(rng) for _ in range(CALIBRATION_NETWORKS - 1)),
            ]
            latency.calibrate(
                [self.widest(genome, self.allowed, self.fits) or self.smallest for genome in genomes]
            )
        if not self.fits(self.smallest):
            raise self.refusal(self.smallest)

    def smallest_of(self, allowed: AllowedWidths) -> Encoding:
        return allowed.scaled(self.genomes.shape(self.genomes.central(0)), -math.inf)

    def aim_for_speed(self, wanted_ms: float) -> None:
        """Unless no aligned network is that fast within the budget."""
        leanest = self.smallest_of(AllowedWidths(self.space, RATIO_ALIGNMENT))
        if self.fits(leanest) and typical_ms(self.counter, leanest) <= wanted_ms:
            self.alignment, self.max_typical_ms = RATIO_ALIGNMENT, wanted_ms

    def around(self, centre: Centre) -> Self:
        """The same limits, with genomes that stay near `centre`."""
        other = copy.copy(self)
        other.genomes = self.genomes.around(centre)
        return other

    def key(self) -> dict[str, Any]:
        """What a result under these limits depends on. A profile counts by its timings, not its path."""
        latency = self.latency
        profiled = latency.table.costs_ms.tolist() if latency and self.budget.profile else None
        machine = timing_machine(self.budget.target) if latency and latency.measurable else None
        return {"budget": self.budget.limits, "profile": profiled, "timed_on": machine}

    def usage(self, encoding: Encoding, slowdown: float = 1.0) -> Iterator[float]:
        """The share of each limit that the encoding uses."""
        budget, counter = self.budget, self.counter
        if self.max_macs < math.inf:
            yield counter.macs(encoding) / self.max_macs
        if budget.max_params:
            yield counter.params(encoding) / budget.max_params
        if budget.ratio:
            yield (1 - counter.ratio(encoding)) / (1 - budget.ratio)
        if self.max_typical_ms < math.inf:
            yield typical_ms(counter, encoding) / self.max_typical_ms
        if self.latency and budget.max_latency:
            yield self.latency.predict_ms(encoding) * slowdown / budget.max_latency

    def fits(self, encoding: Encoding, slowdown: float = 1.0) -> bool:
        return all(share <= 1 for share in self.usage(encoding, slowdown))

    def refusal(self, smallest: Encoding) -> SarpruneError:
        costs = self.costs(smallest)
        fastest_ms = self.latency.best_known_ms(smallest) if self.latency else 0
        reachable = {
            "ratio": f"{math.floor(costs['pruned_ratio'] * 1000) / 1000}",
            "max_macs": format_count(costs["macs"] * 1.001),
            "max_params": format_count(costs["params"] * 1.001),
            "max_latency": f"{max(fastest_ms, costs.get('predicted_latency_ms', 0)) * 1.1:.3g}",
        }
        names = [name for name in self.budget.limits if name in reachable]
        options = " ".join(f"--{name.replace('_', '-')} {reachable[name]}" for name in names)
        return SarpruneError(f"No network meets this budget. The tightest that can be met is {options}.")

    def costs(self, encoding: Encoding) -> Costs:
        counter = self.counter
        costs = Costs(
            params=counter.params(encoding), macs=counter.macs(encoding), pruned_ratio=counter.ratio(encoding)
        )
        if self.latency:
            costs["predicted_latency_ms"] = self.latency.predict_ms(encoding)
        return costs

    @property
    def main_cost_name(self) -> CostName:
        """The cost that a Pareto front trades against fitness."""
        return "predicted_latency_ms" if self.latency else "params" if self.budget.max_params else "macs"

    def main_cost(self, encoding: Encoding) -> float:
        return self.costs(encoding)[self.main_cost_name]

    def target_latency(self, encoding: Encoding) -> TargetLatency | None:
        if (latency := self.latency) is None:
            return None
        return TargetLatency(
            target=self.budget.target,
            ms=latency.best_known_ms(encoding),
            source="measured" if latency.measurable else latency.table.source,
            estimated=latency.table.estimated,
        )

    def encoding_of(
        self, genome: np.ndarray, allowed: AllowedWidths, fits: Fits | None = None
    ) -> Encoding | None:
        """The genome's network, as large as the budget allows, if it is worth trying."""
        encoding = self.widest(genome, allowed, fits or self.fits)
        return encoding if encoding and self.lean_enough(encoding) else None

    def widest(self, genome: np.ndarray, allowed: AllowedWidths, fits: Fits) -> Encoding | None:
        return allowed.widest(self.genomes.shape(genome), self.genomes.shares(genome), fits)

    def operator_share(self, encoding: Encoding) -> float:
        table = self.latency.table if self.latency else TYPICAL_CPU
        layers, operators = latency_terms(table, self.counter, encoding)
        return float(operators / (layers + operators))

    def lean_enough(self, encoding: Encoding) -> bool:
        """Pooling and fusion take time that width would use better, once a network has trained.

        Fitness does not show that: it favours the base's own parts, whose weights need least relearning.
        Once a structure is chosen, any network near it is tried.
        """
        return bool(self.genomes.centre) or self.operator_share(encoding) <= self.max_operator_share

    def uniform_share(self) -> float:
        """The share of the base's widths that the budget pays for, if every group is narrowed alike."""
        own = copy.copy(self)
        own.max_typical_ms = math.inf
        uniform = self.allowed.uniform(own.fits) or self.allowed.uniform(own.fits, self.smallest)
        assert uniform is not None
        return max(np.array(uniform.widths)[self.space.widths == self.space.widths.max()]) / int(
            self.space.widths.max()
        )

    def spent(self, encoding: Encoding) -> float | None:
        """The share that the encoding uses of the tightest limit on a cost, if the budget has one."""
        budget, latency = self.budget, self.target_latency(encoding)
        costs = self.counter.macs(encoding), self.counter.params(encoding), latency["ms"] if latency else 0
        limits = budget.max_macs, budget.max_params, budget.max_latency
        return max((cost / limit for cost, limit in zip(costs, limits, strict=True) if limit), default=None)

    def timing_refusal(self) -> SarpruneError:
        """For when the smallest network should fit, yet `fit_by_timing` timed none within the budget."""
        assert self.budget.max_latency is not None and self.latency is not None
        return SarpruneError(
            f"No network that this method chose was timed within {self.budget.max_latency:g} ms. Try "
            f"--max-latency {1.25 * self.budget.max_latency:.3g}. If the machine was busy, delete "
            f"{self.latency.folder.path} to time them again."
        )

    def fit_by_timing(self, make: Callable[[Fits], Encoding | None]) -> Encoding | None:
        """Run `make` under the budget. Where latency can be timed, repeat until a timing fits too."""
        if self.latency is None or self.budget.max_latency is None or not self.latency.measurable:
            return make(self.fits)
        low, high = (share * self.budget.max_latency for share in TIMING_BAND)
        slowdown, best, best_ms = 1.02, None, 0.0
        for attempt in range(TIMING_ROUNDS):
            if (made := make(partial(self.fits, slowdown=slowdown))) is None:
                break
            measured_ms = self.latency.measure_ms(made)
            if best_ms < measured_ms <= high:
                best, best_ms = made, measured_ms
            if best_ms >= low or (best and attempt):
                break
            slowdown = measured_ms / self.latency.predict_ms(made) * (1.03 + 0.03 * attempt)
        return best
