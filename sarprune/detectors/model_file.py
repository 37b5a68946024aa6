"""The model file: one safetensors file that holds weights of any widths and what they are for."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from sarprune.card import ModelCard
from sarprune.detectors.base import Detector
from sarprune.detectors.families import build_detector
from sarprune.detectors.resize import load_resized
from sarprune.files import atomic
from sarprune.runtime.errors import SarpruneError

FORMAT = 1


def checksum(state: dict[str, Tensor]) -> int:
    value = 0
    for name in sorted(state):
        value = zlib.crc32(state[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return value


def write_tensors(path: Path, state: dict[str, Tensor], header: dict[str, Any]) -> None:
    state = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in state.items()
    }
    metadata = {"sarprune": json.dumps({"format": FORMAT, "crc32": checksum(state), **header})}
    with atomic(path) as partial:
        # Not save_file, which makes files that only their owner can read.
        partial.write_bytes(save(state, metadata))


@contextmanager
def reading(path: Path) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """Yield a file's tensors and header. A fault in either, found here or by the block, names the file."""
    if not path.is_file():
        raise SarpruneError(f"{path} does not exist. Give the path of a model file.")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["sarprune"])
            if header["format"] > FORMAT:
                raise SarpruneError(
                    f"{path} has model format {header['format']}. Upgrade sarprune to open it."
                )
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if checksum(state) != header["crc32"]:
            raise ValueError("its weights do not match their checksum")
        yield state, header
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error} entry" if isinstance(error, KeyError) else error
        raise SarpruneError(
            f"{path} is damaged or is not this kind of model file: {cause}. Copy it again, or delete it and "
            "rerun the command that wrote it."
        ) from error


def convolutions(model: nn.Module) -> dict[str, nn.Conv2d]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)}


def save_model(model: nn.Module, path: Path | str) -> None:
    """Write a detector, for `load_model`, or any other module, for `restore_module`."""
    strides = {name: layer.stride for name, layer in convolutions(model).items() if layer.stride != (1, 1)}
    card = {"card": model.card.to_dict()} if isinstance(model, Detector) else {}
    write_tensors(Path(path), model.state_dict(), {"strides": strides, **card})


def fill(model: nn.Module, state: dict[str, Tensor], header: dict[str, Any]) -> None:
    load_resized(model, state)
    for name, layer in convolutions(model).items():
        layer.stride = tuple(header["strides"].get(name, (1, 1)))
    model.eval()


def load_model(path: Path | str) -> Detector:
    """The detector in a model file, on the CPU and ready to predict."""
    with reading(Path(path)) as (state, header):
        model = build_detector(ModelCard(**header["card"]))
        fill(model, state, header)
    return model


def restore_module(model: nn.Module, path: Path | str) -> nn.Module:
    """Shrink a fresh instance of your own module to the pruned one in a model file, in place."""
    with reading(Path(path)) as (state, header):
        fill(model, state, header)
    return model
