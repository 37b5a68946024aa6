"""Values worked from the LMSD-YOLO paper's Tables 1 and 2 and its Equations 3 and 5."""

import math

import pytest
import torch
import torch.nn.functional as F

from sarprune.detectors.acon import AconC, MetaAcon, acon

P1, P2, BETA = torch.tensor([2.0, 0.5, 0.8], dtype=torch.float64)


def test_acon_c_by_hand():
    # At x = 1: 1.5 sigmoid(1.2) + 0.5. At x = -2: -3 sigmoid(-2.4) - 1.
    x = torch.tensor([1.0, -2.0, 0.0])
    assert acon(x, P1, P2, BETA).tolist() == pytest.approx([1.652787, -1.249518, 0], abs=1e-5)


def test_the_slope_has_the_papers_limits_and_bounds():
    x = torch.linspace(-30, 30, 60001, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(acon(x, P1, P2, BETA).sum(), x)
    assert [slope[-1], slope[0]] == pytest.approx([2.0, 0.5])
    assert slope.max() == pytest.approx(1.0998 * 2 - 0.0998 * 0.5, abs=1e-4)
    assert slope.min() == pytest.approx(1.0998 * 0.5 - 0.0998 * 2, abs=1e-4)


def test_acon_c_starts_as_silu():
    x = torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(AconC(3)(x), F.silu(x))


@torch.no_grad()
def test_meta_acon_takes_beta_from_each_images_mean():
    layer = MetaAcon(1)
    for name, value in {
        "p1": 2,
        "p2": 0.5,
        "squeeze.weight": 2,
        "expand.weight": -0.5,
        "expand.bias": 1,
    }.items():
        layer.get_parameter(name).fill_(value)
    layer.squeeze.bias.zero_()
    # The means 1 and 2 give the betas sigmoid(0) and sigmoid(-1).
    result = layer(torch.tensor([[1.0, 1.0], [1.0, 3.0]]).view(2, 1, 1, 2))[:, 0, 0, 0]
    wanted = [1.5 / (1 + math.exp(-1.5 * beta)) + 0.5 for beta in (0.5, 1 / (1 + math.e))]
    assert result.tolist() == pytest.approx(wanted)


def test_meta_acons_training_gradient_is_the_true_one():
    x = torch.randn(2, 3, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(MetaAcon(3).double().train(), x)


@pytest.mark.parametrize("kind", [AconC, MetaAcon])
def test_activations_stay_in_16_bits(kind):
    with torch.autocast("cpu", torch.bfloat16):
        assert kind(4)(torch.randn(2, 4, 3, 3).bfloat16()).dtype == torch.bfloat16
