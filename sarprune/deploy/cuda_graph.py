"""Timing a PyTorch module on a GPU that has no TensorRT."""

import copy

import torch
from torch import Tensor, nn

from sarprune.runtime.errors import SarpruneError
from sarprune.runtime.stopwatch import median_ms


def graph_latency_ms(module: nn.Module, example: Tensor, seconds: float) -> float:
    """Median time in FP16, replayed as a CUDA graph so that, as in an engine, Python adds nothing."""
    if not torch.cuda.is_available():
        raise SarpruneError("The target cuda needs an NVIDIA GPU, and none was found. Use --target cpu.")
    module = copy.deepcopy(module).eval().cuda().half()
    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    example = example.cuda().half()
    if example.ndim == 4:
        example = example.contiguous(memory_format=torch.channels_last)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):
                module(example)
        stream.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            module(example)

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return median_ms(replay, seconds)
