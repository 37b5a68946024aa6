"""Splits that a dataset declares: lists of names, as in VOC's ImageSets, and YOLO's `data.yaml`."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from sarprune.data.formats.folder import Folder, above_roles, is_text_label, split_name
from sarprune.data.formats.labels import Reading, read_bytes, read_lines
from sarprune.data.paths import fold
from sarprune.data.samples import Problem

YAML_SUFFIXES = (".yaml", ".yml")


def read_settings(candidates: list[Path], reading: Reading) -> tuple[Path, dict[str, Any]] | None:
    """The YAML file that describes a dataset. Values stay text, so a class called `no` keeps its name."""
    found = {}
    for file in candidates:
        import yaml

        with reading.of(file):
            try:
                settings = yaml.load(read_bytes(file, 2**20), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise ValueError(
                    f"it is not valid YAML ({' '.join(str(error).split())}). Correct it"
                ) from None
            if isinstance(settings, dict) and {"names", "train"} & settings.keys():
                found[file] = settings
                if len(found) > 1:
                    raise ValueError(
                        f"{next(iter(found)).name} describes this dataset too. Give the one to use"
                    )
    return next(iter(found.items()), None)


def _entries(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """Each split's name with each of its folders or lists."""
    return [
        (split, entry.replace("\\", "/"))
        for key, value in settings.items()
        if (split := split_name(key))
        # Ultralytics insists on `val`, so a dataset without one names its training images again.
        and (split != "val" or value != settings.get("train"))
        for entry in (value if isinstance(value, list) else [value])
        if entry and isinstance(entry, str) and entry not in ("null", "~")
    ]


def _locate(entry: str, file: Path, settings: dict[str, Any]) -> Path | None:
    """A downloaded `data.yaml` often has the paths of its author's machine, so their tails are tried too."""
    parts = [part for part in PurePosixPath(entry).parts if part not in ("/", "..")]
    base = settings.get("path")
    guesses = [file.parent.joinpath(*parts[start:]) for start in range(max(len(parts), 1))]
    guesses.insert(1, file.parent / (base if isinstance(base, str) else "") / entry)
    return next((Path(os.path.normpath(guess)) for guess in guesses if guess.exists()), None)


def settings_root(file: Path, settings: dict[str, Any]) -> Path:
    """The folder that holds the splits which a `data.yaml` names. It may be elsewhere than the file."""
    places = [place for _, entry in _entries(settings) if (place := _locate(entry, file, settings))]
    if all(place.is_relative_to(file.parent) for place in places):
        return file.parent
    return Path(os.path.commonpath([above_roles(p) if p.is_dir() else p.parent for p in places]))


def _read_list(file: Path, folder: Folder, labelled: set[Path], reading: Reading) -> list[Path]:
    images = []
    with reading.of(file):
        for number, name in read_lines(file):
            found = folder.find(name, file) or folder.find(name.split()[0], file)
            if len(found) != 1 or found[0] not in labelled:
                # A copy without labels may fit the name as well as the labelled one does.
                found = folder.find(name, file, among=labelled) or found
            if len(found) > 1:
                raise ValueError(
                    f"line {number}, {name}, could be {found[0]} or {found[1]}. Write its folder"
                )
            if not found:
                detail = f"line {number} lists {name}, and there is no such image. It is left out."
                reading.problems.append(Problem("missing image", file, detail))
            images += found
        if not images:
            reading.problems.append(
                Problem("missing split", file, "it lists no image, so it makes no split.")
            )
    return images


def _is_class_list(file: Path) -> bool:
    """VOC's `ship_train.txt` marks each image of a split with 1 or -1. It is not a split itself."""
    with file.open("rb") as content:
        return "_" in file.stem and re.fullmatch(rb"\S+\s+(-1|0|1)\s*", content.readline(1024)) is not None


def declared_splits(folder: Folder, labelled: set[Path], reading: Reading) -> dict[str, list[Path]]:
    """Each declared split's images, or nothing if the dataset leaves that to its folders."""
    splits: dict[str, list[Path]] = {}
    if folder.settings:
        file, settings = folder.settings
        for split, entry in _entries(settings):
            place = _locate(entry, file, settings)
            if place is None:
                detail = f"the {split} split, {entry}, is not there. It is left out."
                reading.problems.append(Problem("missing split", file, detail))
            elif place.is_dir():
                splits.setdefault(split, []).extend(i for i in folder.images if i.is_relative_to(place))
            else:
                splits.setdefault(split, []).extend(_read_list(place, folder, labelled, reading))
        if splits:
            return splits
    for file in folder.files:
        if file.suffix.lower() != ".txt" or is_text_label(file, folder):
            continue
        in_sets = "imagesets" in (fold(file.parent.name), fold(file.parent.parent.name))
        if in_sets and fold(file.parent.name) in ("layout", "segmentation", "action"):
            continue
        name = split_name(file.stem)
        if (in_sets or (name and file.parent == folder.root)) and not _is_class_list(file):
            # CVAT calls its only list default.txt.
            name = name or ("train" if fold(file.stem) == "default" else fold(file.stem))
            splits.setdefault(name, []).extend(_read_list(file, folder, labelled, reading))
    return {name: images for name, images in splits.items() if images}
