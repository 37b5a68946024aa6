"""Finding image files, and naming and making folders for them."""

import os
import shutil
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from sarprune.runtime.errors import SarpruneError
from sarprune.runtime.predict import SUFFIXES

MAX_FILES = 1_000_000


def fold(name: str) -> str:
    """A name in the form that ignores letter case, spacing, and how accents are composed."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


def walk(root: Path) -> list[Path]:
    """Every file under `root` but hidden ones, in a fixed order. Links are followed, but not in circles."""
    files: list[Path] = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        visible = (name for name in sorted(subfolders) if not name.startswith((".", "__MACOSX")))
        above = {parent.resolve() for parent in (here, *here.parents)} if subfolders else set()
        subfolders[:] = [name for name in visible if (here / name).resolve() not in above]
        files += [here / name for name in sorted(names) if not name.startswith(".")]
        if len(files) > MAX_FILES:
            raise SarpruneError(
                f"{root} holds more than the limit of {MAX_FILES:,} files. Give a smaller folder."
            )
    return files


def is_image(path: PurePosixPath | Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `out` once the block has succeeded. Nothing is ever replaced."""
    out = out.resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise SarpruneError(f"{out} exists and is not empty. Give a new folder, or remove that one.")
    partial = out.with_name(f".partial-{os.getpid()}-{out.name}")
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def unique_stem(stem: str, taken: Counter[str]) -> str:
    """A stem that is not yet in `taken`. The number goes in front, where it leaves a tile's ending alone."""
    stem = unique = stem.strip().lstrip("#.")
    while taken[fold(unique)] or not unique:
        taken[fold(stem)] += 1
        unique = f"{taken[fold(stem)]}-{stem}"
    taken[fold(unique)] += 1
    return unique
