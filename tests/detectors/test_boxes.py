import math

import pytest
import torch

from sarprune.detectors.boxes import BOX_MEASURES, ciou, diou, iou, siou

# They share 2 x 1 of a union of 18. Their centres are (2, 1) and (4, 2.5), in an enclosing box of 6 x 4.
A, B = torch.tensor([0.0, 0, 4, 2]), torch.tensor([2.0, 1, 6, 4])


def test_iou_diou_and_ciou_by_hand():
    aspect = 4 / math.pi**2 * (math.atan(4 / 2) - math.atan(4 / 3)) ** 2
    assert iou(A, B) == pytest.approx(2 / 18)
    assert diou(A, B) == pytest.approx(2 / 18 - 6.25 / 52, abs=1e-6)
    assert ciou(A, B) == pytest.approx(2 / 18 - 6.25 / 52 - aspect**2 / (16 / 18 + aspect), abs=1e-6)


def test_siou_by_hand():
    # The sine is 1.5 / 2.5, so the angle cost is 0.96 and gamma is 1.04.
    distance = 2 - math.exp(-1.04 * (2 / 6) ** 2) - math.exp(-1.04 * (1.5 / 4) ** 2)
    shape = (1 - math.exp(-1 / 3)) ** 4
    assert 1 - siou(A, B) == pytest.approx(1 - 2 / 18 + (distance + shape) / 2)


def siou_loss_as_printed(a, b):
    """Equations 11 to 24, one by one."""
    dx, dy = ((b[i] + b[i + 2] - a[i] - a[i + 2]) / 2 for i in (0, 1))
    sine = min(abs(dx), abs(dy)) / math.hypot(dx, dy)
    gamma = 2 - (1 - 2 * math.sin(math.asin(sine) - math.pi / 4) ** 2)
    costs = 0
    for i, offset in enumerate((dx, dy)):
        rho = (offset / (max(a[i + 2], b[i + 2]) - min(a[i], b[i]))) ** 2
        ours, theirs = a[i + 2] - a[i], b[i + 2] - b[i]
        costs += 1 - math.exp(-gamma * rho) + (1 - math.exp(-abs(ours - theirs) / max(ours, theirs))) ** 4
    return 1 - float(iou(torch.tensor(a), torch.tensor(b))) + costs / 2


def test_siou_equals_the_papers_equations_on_random_boxes():
    a, b = (
        (torch.rand(2, 100, 2, 2, generator=torch.Generator().manual_seed(0)) * 20 + 1).cumsum(2).flatten(2)
    )
    wanted = [siou_loss_as_printed(*pair) for pair in zip(a.tolist(), b.tolist(), strict=True)]
    assert (1 - siou(a, b)).tolist() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("name", BOX_MEASURES)
@pytest.mark.parametrize(
    "other",
    [[0, 0, 4, 2], [-1, -2, 5, 4], [1, 0, 5, 2], [1, 1, 5, 3], [0, 0, 0, 0], [900, 900, 901, 901]],
    ids=["identical", "concentric", "level", "diagonal", "empty", "far"],
)
def test_gradients_are_finite(name, other):
    box = A.clone().requires_grad_()
    value = BOX_MEASURES[name](box, torch.tensor(other).float())
    value.backward()
    assert value.isfinite() and box.grad.abs().max() < 10


@pytest.mark.parametrize("name", BOX_MEASURES)
def test_identical_boxes_cost_nothing(name):
    assert BOX_MEASURES[name](B, B) == pytest.approx(1)
