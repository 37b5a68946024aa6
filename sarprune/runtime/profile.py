"""Timing the probe networks: the layer table from which a search predicts latency."""

import json
import zipfile
from pathlib import Path
from typing import IO, Any, Callable, Dict, List, Union

import numpy as np

from .builder import build_engine
from .engine import Engine
from .machine import describe
from .stopwatch import Backend, time_calls

INDEX = "probes.json"


def tensorrt_backend(model: bytes, precision: str) -> Engine:
    return Engine(build_engine(model, precision))


def time_probes(
    probes: List[Dict[str, Any]],
    load: Callable[[Dict[str, Any]], Backend],
    seconds: float,
    on_probe: Callable[[int, int], None],
) -> Dict[str, Any]:
    """Each probe's lower quartile over `seconds`, since other work on the machine can only slow it."""
    rows = []
    for probe in probes:
        network = load(probe)
        call = network.alone(np.random.RandomState(0).rand(*probe["shape"]).astype(np.float32))
        rows.append({**probe, "latency_ms": float(np.percentile(time_calls(call, seconds), 25))})
        on_probe(len(rows), len(probes))
    return {**network.platform, **describe(), "probes": rows}


def time_archive(
    archive: Union[Path, IO[bytes]],
    load: Callable[[bytes], Backend],
    seconds: float,
    on_probe: Callable[[int, int], None],
) -> Dict[str, Any]:
    with zipfile.ZipFile(archive) as files:
        probes = json.loads(files.read(INDEX))
        return time_probes(probes, lambda probe: load(files.read(probe["file"])), seconds, on_probe)
