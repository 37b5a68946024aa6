"""Rewrite the tables at the end of docs/predict.md from the results of scenes.py and predict.py."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from records import RESULTS, markdown_table, read_rows

PAGE = Path(__file__).parents[1] / "docs" / "predict.md"
MARK = "<!-- Written by benchmarks/predict_tables.py from here on. -->"
METRICS = ("ap50", "ap", "precision", "recall")


def race(entry: dict[str, Any]) -> Iterator[list[Any]]:
    yield ["Program", "Seconds", "Peak MB", "Times sarprune's time"]
    for name, row in entry["rows"].items():
        ratio = row["seconds"] / entry["rows"]["sarprune"]["seconds"]
        yield [name, f"{row['seconds']:.2f}", f"{row['peak_mb']:.0f}", f"{ratio:.1f}"]


def size(entry: dict[str, Any]) -> Iterator[list[Any]]:
    yield ["Pixels", "Seconds", "Peak MB"]
    for row in entry["rows"]:
        yield [f"{row['width']:,} x {row['height']:,}", f"{row['seconds']:.1f}", f"{row['peak_mb']:.0f}"]


def forms(entry: dict[str, Any]) -> Iterator[list[Any]]:
    yield [f"SSDD {entry['split']} as", "AP50", "AP", "Precision", "Recall"]
    for name, row in entry["rows"].items():
        yield [name, *(f"{row[key]:.3f}" for key in METRICS)]


def tiling(entry: dict[str, Any]) -> Iterator[list[Any]]:
    scenes = entry["scenes"]
    mean = {key: sum(row[key] for row in scenes) / len(scenes) for key in METRICS}
    return forms(
        entry | {"rows": {"chips": entry["chips"], f"one scene, mean of {len(scenes)} layouts": mean}}
    )


SECTIONS = [
    ("predict", "chips", race, "SSDD's test images beside YOLO11n at 416 px", " --data SSDD"),
    ("predict", "scene", race, "A simulated 4,000 x 4,000 scene beside SAHI with YOLO11n", ""),
    ("scenes", "size", size, "Simulated uint16 GeoTIFFs up to Sentinel-1's size", ""),
    ("scenes", "tiling", tiling, "The same ships as chips and as a tiled scene", " --data SSDD"),
    ("scenes", "forms", forms, "The same ships in other pixel forms", " --data SSDD"),
]


def tables(results: Path) -> Iterator[str]:
    for script, part, rows, title, options in SECTIONS:
        file, command = results / f"{script}.json", f"`python benchmarks/{script}.py {part}{options}`"
        entry = read_rows(file).get(part)
        yield f"### {title}"
        if not entry:
            yield f"Not measured. Run {command}."
            continue
        model = "`{name}` ({gmacs:.2f} GMACs at {imgsz} px)".format(
            gmacs=entry["model"]["macs"] / 1e9, **entry["model"]
        )
        yield f"{command}, with {model} on {entry['hardware']}."
        yield markdown_table(rows(entry))


if __name__ == "__main__":
    prose = PAGE.read_text(encoding="utf-8").split(MARK)[0]
    PAGE.write_text(prose + "\n\n".join([MARK, *tables(RESULTS)]) + "\n", encoding="utf-8")
