"""The check that a traced space is right: a sliced network computes what the masked one does."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sarprune.prune.masking import Masks
from sarprune.prune.slicing import kept_positions, slice_model
from sarprune.prune.space import ChannelSpace, Encoding
from sarprune.runtime.errors import SarpruneError

TOLERANCE = 2e-3


def random_encoding(space: ChannelSpace, rng: np.random.Generator) -> Encoding:
    widths = rng.integers(np.maximum(1, space.widths // 4), space.widths + 1)
    view = list(space.views)[rng.integers(len(space.views))]
    return Encoding(tuple(widths.tolist()), tuple((rng.random(len(space.blocks)) < 0.7).tolist()), *view)


def mismatch(name: str, cause: str) -> SarpruneError:
    """`name` is a module's, or empty for the model itself."""
    remedy = (
        f"Keep that module whole with `model.get_submodule({name!r}).prune_opaque = 'reason'`."
        if name
        else "Move that step into a module, and set `prune_opaque = 'reason'` on it to keep it whole."
    )
    return SarpruneError(
        f"Pruning would break this model at {name or 'its top level'}: {cause}. Channels are used there, or "
        f"just before, in a way that tracing cannot follow. {remedy}"
    )


@contextmanager
def blaming(model: nn.Module, explain: Callable[[str, str], SarpruneError]) -> Iterator[None]:
    """Replace an error in a forward pass by `explain(name, cause)`, for the innermost running module."""
    running: list[str] = []

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            enter = partial(lambda name, *_: running.append(name), name)
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        try:
            yield
        except (RuntimeError, ValueError, AssertionError, IndexError, TypeError) as error:
            raise explain(running[-1] if running else "", str(error).partition("\n")[0]) from error


def layer_outputs(model: nn.Module, example: Tensor) -> dict[str, Any]:
    """What each module returned, by name. The model's own outputs are under the empty name."""
    outputs = {}

    def record(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        outputs[name] = output.clone() if isinstance(output, Tensor) else output

    for name, module in model.named_modules():
        module.register_forward_hook(partial(record, name))
    with blaming(model, mismatch):
        model(example)
    return outputs


def compare(name: str, sliced: Tensor, masked: Tensor) -> None:
    sliced, masked = sliced.float().nan_to_num(), masked.float().nan_to_num()
    if sliced.shape != masked.shape or (sliced - masked).abs().max() > TOLERANCE * masked.abs().max() + 1e-12:
        raise mismatch(name, "the sliced network's values differ from the masked network's")


@torch.no_grad()
def verify(model: nn.Module, space: ChannelSpace, example: Callable[[int], Tensor], seed: int = 0) -> None:
    """Try a random encoding on randomly ordered channels, and name the first layer that goes wrong."""
    rng = np.random.default_rng(seed)
    encoding, model = random_encoding(space, rng), copy.deepcopy(model).cpu().float().eval()
    # A group that kept its width by chance would hide whatever depends on that width.
    encoding = replace(encoding, widths=tuple(np.minimum(encoding.widths, space.widths - 1).clip(1).tolist()))
    keep = [torch.from_numpy(rng.permutation(width)) for width in space.widths]
    inputs = example(encoding.imgsz)
    whole = replace(encoding, widths=space.full.widths, blocks=space.full.blocks)
    original, reordered, masked = (slice_model(model, space, whole, order) for order in (None, keep, keep))
    masks = Masks(space)
    masked.load_state_dict(masks.apply(masked.state_dict(), torch.from_numpy(masks.vector(encoding))))
    sliced = slice_model(model, space, encoding, keep)

    # Reordering tests the indices. Right shapes, and even slicing against masking, would not.
    for ours, reference, widths, order in (
        (reordered, original, whole.widths, keep),
        (sliced, masked, encoding.widths, None),
    ):
        got, wanted = layer_outputs(ours, inputs), layer_outputs(reference, inputs)
        for layer in space.layers:
            if layer.name in got:
                axis = 1 if isinstance(ours.get_submodule(layer.name), nn.Conv2d) else -1
                positions = kept_positions(space, layer.outputs, widths, order)
                compare(layer.name, got[layer.name], wanted[layer.name].index_select(axis, positions))
        for pair in zip(tree_leaves(got[""]), tree_leaves(wanted[""]), strict=True):
            if isinstance(pair[0], Tensor):
                compare("", *pair)
