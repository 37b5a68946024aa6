"""Timing a call."""

import time
from typing import Any, Callable, Dict

import numpy as np

MIN_RUNS = 5


def time_calls(call: Callable[[], Any], seconds: float) -> np.ndarray:
    """Each call's time in milliseconds, over about `seconds`, after a warm-up a quarter as long."""
    warm = time.perf_counter() + seconds / 4
    call()
    while time.perf_counter() < warm:
        call()
    marks = [time.perf_counter()]
    while len(marks) <= MIN_RUNS or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return np.diff(marks) * 1000


def median_ms(call: Callable[[], Any], seconds: float) -> float:
    return float(np.median(time_calls(call, seconds)))


def summarise(times_ms: np.ndarray, prefix: str = "") -> Dict[str, Any]:
    return {
        prefix + "latency_ms": float(np.median(times_ms)),
        prefix + "p99_ms": float(np.percentile(times_ms, 99)),
        prefix + "fps": float(1000 / times_ms.mean()),
        prefix + "runs": len(times_ms),
    }
