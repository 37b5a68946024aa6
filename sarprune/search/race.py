"""The race: real training decides among a few networks, by successive halving (Jamieson and Talwalkar 2016).

All entrants train on the same batches. The better half then trains on, so the winner keeps all its steps.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from deap import tools
from torch import Tensor, nn

from sarprune.prune.space import ChannelSpace, Encoding
from sarprune.ranks import share
from sarprune.search.evolution import Candidate
from sarprune.training.loop import Trainer, train, validate
from sarprune.training.recipe import Recipe
from sarprune.training.task import Task


def choose_finalists(candidates: list[Candidate], space: ChannelSpace, count: int) -> list[Candidate]:
    """The best at each count of outputs and input size come first: fitness compares like networks best."""
    ranked = tools.selBest(candidates, len(candidates))
    leaders: dict[object, Candidate] = {}
    for candidate in ranked:
        encoding = candidate.encoding
        leaders.setdefault((space.lost_outputs(encoding), encoding.imgsz, encoding.early_stride), candidate)
    return list(dict.fromkeys([*leaders.values(), *ranked]))[:count]


def heat(
    networks: Mapping[Encoding, nn.Module], task: Task, recipe: Recipe, seed: int, running: Sequence[Encoding]
) -> list[tuple[float, dict[str, Tensor]]]:
    """Each one's validation score and weights, after training side by side."""
    trainers = [Trainer(networks[e], task, recipe, imgsz=e.imgsz, seed=seed, alone=True) for e in running]
    train(f"Racing {len(trainers)}", *trainers)
    return [
        (validate(x.model, task, x.imgsz), {name: t.cpu() for name, t in x.model.state_dict().items()})
        for x in trainers
    ]


def race(
    networks: Mapping[Encoding, nn.Module], task: Task, recipe: Recipe, seed: int
) -> tuple[Encoding, dict[Encoding, list[float]]]:
    """Trains `networks` in place. Returns the winner, and each one's score after each heat that it ran."""
    running, scores = list(networks), {encoding: list[float]() for encoding in networks}
    while len(running) > 1:
        batches = seed + len(scores[running[0]])
        results = share(partial(heat, networks, task, recipe, batches), running)
        for encoding, (score, state) in zip(running, results, strict=True):
            networks[encoding].load_state_dict(state)
            scores[encoding].append(score)
        running = sorted(running, key=lambda encoding: -scores[encoding][-1])[: -(-len(running) // 2)]
    return running[0], scores
