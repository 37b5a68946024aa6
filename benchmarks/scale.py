"""Time and peak memory of whole commands on SSDD, and on ten times as many images.

    python benchmarks/scale.py --data SSDD

The copies have their brightness shifted, so that they are not duplicates. `train` runs two epochs of a small
detector at 416 px.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import cv2
from records import RESULTS, command_line, hardware, record
from scenes import measure

STEPS_A_COPY = 100
CONFIG = "imgsz = 416\ndetector = {{ width = 0.0625, depths = [0, 0, 0, 0, 0] }}\ntrain = {{ steps = {} }}"


def multiply(source: Path, out: Path, copies: int) -> None:
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (out / folder).mkdir(parents=True)
    for split in ("train", "test"):
        names = (source / f"ImageSets/Main/{split}.txt").read_text().split()
        for name in names:
            pixels = cv2.imread(str(source / f"JPEGImages/{name}.jpg"))
            for copy in range(copies):
                cv2.imwrite(str(out / f"JPEGImages/{name}-{copy}.jpg"), cv2.add(pixels, (copy,) * 4))
                shutil.copyfile(source / f"Annotations/{name}.xml", out / f"Annotations/{name}-{copy}.xml")
        listed = (f"{name}-{copy}\n" for name in names for copy in range(copies))
        (out / f"ImageSets/Main/{split}.txt").write_text("".join(listed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    source, rows = parser.parse_args().data, {"--help": {1: measure("-m", "sarprune", "--help")}}
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            data, run, config = (Path(scratch) / name for name in ("data", "run", "config.toml"))
            multiply(source, data, copies)
            config.write_text(CONFIG.format(STEPS_A_COPY * copies))
            commands = {
                "data check": [data, "--out", run.with_suffix(".html")],
                "eval": ["ssdd-tiny", "--data", data],
                "predict": ["ssdd-tiny", data / "JPEGImages", "--out", run.with_suffix(".json")],
                "train": ["--data", data, "--preset", "quick", "--config", config, "--run", run],
            }
            for name, words in commands.items():
                rows.setdefault(name, {})[copies] = measure("-m", "sarprune", *name.split(), *words)
    record(
        RESULTS / "scale.json", "cpu", {"rows": rows, "hardware": hardware("cpu"), "command": command_line()}
    )
    print(rows)


if __name__ == "__main__":
    main()
