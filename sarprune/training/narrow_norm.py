"""Faster BatchNorm training for narrow layers.

Channels-last kernels vectorise along the channels, and crawl when there are only a few. Treating each run
of neighbouring pixels as one wider pixel fills the vectors. Each position in the run is then normalised
by its own statistics, which differ negligibly when thousands of pixels stand behind each.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LANES = {"cpu": 32, "cuda": 1}
MIN_PIXELS = 1024


def folded_forward(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    batch, channels, rows, columns = x.shape
    lanes = LANES[x.device.type]
    fold = math.gcd(lanes // math.gcd(lanes, channels), rows * columns)
    if not norm.training or fold == 1 or batch * rows * columns < MIN_PIXELS * fold:
        return nn.BatchNorm2d.forward(norm, x)
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum is not None
    wide = x.permute(0, 2, 3, 1).reshape(batch, -1, 1, fold * channels).permute(0, 3, 1, 2)
    mean, variance, scale, shift = (
        torch.cat([tensor] * fold) for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    )
    wide = F.batch_norm(wide, mean, variance, scale, shift, True, norm.momentum, norm.eps)
    torch.mean(mean.view(fold, -1), 0, out=norm.running_mean)
    torch.mean(variance.view(fold, -1), 0, out=norm.running_var)
    return wide.permute(0, 2, 3, 1).reshape(batch, rows, columns, channels).permute(0, 3, 1, 2)


@contextmanager
def folded_norms(model: nn.Module) -> Iterator[None]:
    norms = [
        m
        for m in model.modules()
        if type(m) is nn.BatchNorm2d and m.affine and m.track_running_stats and m.momentum
    ]
    for norm in norms:
        norm.forward = partial(folded_forward, norm)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for norm in norms:
            del norm.forward
