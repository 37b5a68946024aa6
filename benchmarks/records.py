"""What the benchmarks share: their files of results, and the tables made from them."""

import json
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sarprune.files import write_json
from sarprune.runtime import machine

RESULTS = Path(__file__).parent / "results"


def hardware(device: str) -> str:
    count = len(os.sched_getaffinity(0))
    cores = f"{count} core{'s' * (count > 1)} of {machine.hardware()}"
    if device == "cpu":
        return cores
    import torch

    return f"{torch.cuda.get_device_name()}, {cores}"


def command_line() -> str:
    """This command, with stand-ins for the folders that differ from one machine to the next."""
    folders = {"--data": "SSDD", "--out": "benchmarks/results"}
    words = ["python", *sys.argv]
    return shlex.join(folders.get(before, word) for before, word in zip(["", *words], words, strict=False))


def read_rows(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def record(path: Path, key: str, row: dict[str, Any]) -> None:
    write_json(path, {**read_rows(path), key: row})


def markdown_table(rows: Iterable[list[Any]]) -> str:
    """The first row is the header. Short rows are padded."""
    header, *body = (
        [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows
    )
    padded = (row + [""] * (len(header) - len(row)) for row in (header, ["---"] * len(header), *body))
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
