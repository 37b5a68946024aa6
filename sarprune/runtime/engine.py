"""Running a TensorRT engine with pycuda: pinned buffers and one stream."""

import threading
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Tuple

import numpy as np

from .builder import import_tensorrt, logger
from .errors import SarpruneError


class Buffer(NamedTuple):
    host: np.ndarray
    device: Any


def import_cuda() -> Any:
    try:
        return import_module("pycuda.driver")
    except (ImportError, OSError) as error:
        raise SarpruneError(
            f"Cannot import pycuda ({error}). Run `PATH=/usr/local/cuda/bin:$PATH pip3 install pycuda`; "
            "on Python 3.6, ask for pycuda==2022.1."
        ) from None


@lru_cache(maxsize=None)
def first_gpu(cuda: Any) -> Tuple[Any, Any]:
    """The device and its primary context, which TensorRT and PyTorch use too."""
    try:
        cuda.init()
        device = cuda.Device(0)
        return device, device.retain_primary_context()
    except cuda.Error as error:
        raise SarpruneError(
            f"CUDA found no usable GPU ({error}). Check the driver; on a Jetson, join the group `video`."
        ) from None


def platform() -> Dict[str, str]:
    """What an engine is tied to."""
    version = import_tensorrt().__version__
    device = first_gpu(import_cuda())[0]
    capability = ".".join(map(str, device.compute_capability()))
    return {"runtime": f"TensorRT {version}", "gpu": f"{device.name()} (capability {capability})"}


def tensor_shapes(engine: Any) -> Dict[str, Tuple[int, ...]]:
    """Each input's and output's shape by its name, in binding order."""
    if hasattr(engine, "num_io_tensors"):
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        return {name: tuple(engine.get_tensor_shape(name)) for name in names}
    indices = range(engine.num_bindings)
    return {engine.get_binding_name(index): tuple(engine.get_binding_shape(index)) for index in indices}


class Engine:
    """A `Network` from a serialised engine whose tensors are FP32 and named images, output0, output1..."""

    def __init__(self, plan: bytes, name: str = "The engine") -> None:
        trt, cuda = import_tensorrt(), import_cuda()
        self.platform, self.cuda, self.lock = platform(), cuda, threading.Lock()
        with self.on_gpu():
            self.runtime = trt.Runtime(logger(trt))
            self.engine = self.runtime.deserialize_cuda_engine(plan)
            self.context = None if self.engine is None else self.engine.create_execution_context()
            if self.context is None:
                raise SarpruneError(
                    f"{name} does not load in TensorRT {trt.__version__}. If memory ran out, close other "
                    "programs. Otherwise run `python3 run.py build --force`."
                )
            self.stream = cuda.Stream()
            buffers = {}
            for tensor, shape in tensor_shapes(self.engine).items():
                host = cuda.pagelocked_empty(shape, np.float32)
                buffers[tensor] = Buffer(host, cuda.mem_alloc(host.nbytes))
            self.addresses = [int(buffer.device) for buffer in buffers.values()]
            self.named = hasattr(self.context, "execute_async_v3")
            if self.named:
                for tensor, address in zip(buffers, self.addresses):
                    self.context.set_tensor_address(tensor, address)
        self.input = buffers["images"]
        # TensorRT may list the outputs in any order.
        self.outputs = [buffers[f"output{index}"] for index in range(len(buffers) - 1)]

    @contextmanager
    def on_gpu(self) -> Iterator[None]:
        """Lets any thread use the engine, one at a time."""
        with self.lock:
            first_gpu(self.cuda)[1].push()
            try:
                yield
            except self.cuda.Error as error:
                raise SarpruneError(f"CUDA failed ({error}). Close other programs and try again.") from None
            finally:
                self.cuda.Context.pop()

    def enqueue(self) -> None:
        context: Any = self.context
        if self.named:
            queued = context.execute_async_v3(self.stream.handle)
        else:
            queued = context.execute_async_v2(self.addresses, self.stream.handle)
        if not queued:
            raise SarpruneError("TensorRT could not run the engine. Run `python3 run.py build --force`.")

    def __call__(self, batch: np.ndarray) -> List[np.ndarray]:
        with self.on_gpu():
            np.copyto(self.input.host, batch)
            self.cuda.memcpy_htod_async(self.input.device, self.input.host, self.stream)
            self.enqueue()
            for output in self.outputs:
                self.cuda.memcpy_dtoh_async(output.host, output.device, self.stream)
            self.stream.synchronize()
            return [np.array(output.host) for output in self.outputs]

    def alone(self, batch: np.ndarray) -> Callable[[], Any]:
        self(batch)

        def execute() -> None:
            with self.on_gpu():
                self.enqueue()
                self.stream.synchronize()

        return execute
