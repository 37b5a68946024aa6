"""An ONNX model on the CPU, run by ONNX Runtime."""

import os
from pathlib import Path
from typing import Any, Callable, List, Optional, Union

import numpy as np

from .errors import SarpruneError


def cpu_threads() -> int:
    """The cores that this process may use, or fewer if OMP_NUM_THREADS says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(asked))) if asked.isdigit() else cores


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise SarpruneError(f"Cannot import onnxruntime ({error}). Run: pip3 install onnxruntime") from None
    return onnxruntime


class Session:
    """A `Network`. Several threads may call it at once."""

    def __init__(self, model: Union[Path, bytes], threads: Optional[int] = None) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or cpu_threads()
        options.log_severity_level = 4
        source = model if isinstance(model, bytes) else str(model)
        try:
            self.session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no narrower base class.
            name = "The exported model" if isinstance(model, bytes) else model
            raise SarpruneError(
                f"{name} does not load in ONNX Runtime ({error}). Export it with `sarprune deploy`."
            ) from None
        self.input = self.session.get_inputs()[0].name
        self.platform = {
            "runtime": f"ONNX Runtime {onnxruntime.__version__}",
            "threads": options.intra_op_num_threads,
        }

    def __call__(self, batch: np.ndarray) -> List[np.ndarray]:
        return self.session.run(None, {self.input: batch})

    def alone(self, batch: np.ndarray) -> Callable[[], Any]:
        return lambda: self(batch)
