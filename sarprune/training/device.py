"""Choosing a device, and the ways of running fast on each kind."""

import ctypes
import platform
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sarprune.ranks import local_rank
from sarprune.runtime.errors import SarpruneError

Model = TypeVar("Model", bound=nn.Module)

CUDA_DTYPE = torch.float16
EAGER_CALLS = 2


def pick_device(name: str | None = None) -> torch.device:
    """`cpu`, `cuda` or `cuda:N`. By default, a GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    wanted = f"cuda:{local_rank()}" if name == "cuda" else name
    if wanted not in gpus:
        raise SarpruneError(f"There is no device {name!r} here. Choose from: {', '.join(['cpu', *gpus])}.")
    torch.cuda.set_device(wanted)
    return torch.device(wanted)


@cache
def half_dtype(kind: str) -> torch.dtype | None:
    """The 16-bit type that a kind of device computes in natively, if any."""
    if kind == "cuda":
        return CUDA_DTYPE
    # The second follows ONEDNN_MAX_CPU_ISA, but is also true where oneDNN only emulates the type.
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else None


def autocast(device: torch.device) -> torch.autocast:
    dtype = half_dtype(device.type)
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, which must then zero them at every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for setting in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(setting, 2**30)


def place(model: Model, device: torch.device) -> Model:
    """Move a model to the device, channels last, in place."""
    keep_freed_memory()
    for layer in model.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and layer.kernel_size == (1, 1) != layer.stride
            and device.type == "cpu"
        ):
            vars(layer)["_conv_forward"] = partial(subsampled_convolution, layer)
    return model.to(device)._apply(lambda x: x.to(memory_format=torch.channels_last) if x.ndim == 4 else x)


def subsampled_convolution(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A strided 1x1 convolution without its stride, with which PyTorch's backward pass can crash on a CPU."""
    if any(padding := layer._reversed_padding_repeated_twice):
        x = F.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    return F.conv2d(x[..., :: layer.stride[0], :: layer.stride[1]], weight, bias, groups=layer.groups)


def widened(values: Any) -> Any:
    """The same structure, with its 16-bit tensors in FP32."""
    return tree_map_only(
        Tensor, lambda x: x.float() if x.dtype in (torch.half, torch.bfloat16) else x, values
    )


def on_device(values: Any, device: torch.device) -> Any:
    return widened(tree_map_only(Tensor, lambda x: x.to(device), values))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(
            error
        ):
            raise
        raise SarpruneError(
            "The device ran out of memory. Lower --batch, or choose a smaller --imgsz or --preset. Finished "
            "stages and checkpoints are kept."
        ) from error


class Replayer:
    """Calls a function of tensors: as a CUDA graph for each key and shape if asked to, else directly.

    It has a stream of its own, so that several replayers fill a GPU together.
    """

    def __init__(self, device: torch.device, capture: bool) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.capture = capture and self.stream is not None
        self.pool = torch.cuda.graph_pool_handle() if self.capture else None
        self.calls: dict[Hashable, int] = {}
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def on_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def __call__(self, key: Hashable, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Use inside `on_stream`. The result is valid until the next call."""
        if not self.capture:
            return function(*inputs)
        key = (key, *(tensor.shape for tensor in inputs))
        self.calls[key] = self.calls.get(key, 0) + 1
        if self.calls[key] <= EAGER_CALLS:
            return function(*inputs)
        if key not in self.graphs:
            graph, held = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
                self.graphs[key] = graph, held, function(*held)
        graph, held, result = self.graphs[key]
        for slot, tensor in zip(held, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return result


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
