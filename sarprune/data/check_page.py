"""The self-contained page that `data check` writes: counts, ship sizes, a contact sheet and the problems."""

import base64
import io
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sarprune.data.drawing import draw_boxes
from sarprune.data.images import open_image
from sarprune.data.samples import Dataset, Sample
from sarprune.files import atomic

SHEET_IMAGES = 24
STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 1em 0 }
th, td { text-align: left; padding: .25em 1em .25em 0; border-bottom: 1px solid #ddd; vertical-align: top }
td, h1, figcaption { overflow-wrap: anywhere } td:first-child { white-space: nowrap }
img { max-width: 100% } figure { margin: 0 } figcaption { font-size: 12px; color: #555 }
.sheet { display: grid; grid-template-columns: repeat(auto-fill, minmax(250px, 1fr)); gap: 1em }
"""


def _img(content: bytes, kind: str, alt: str) -> str:
    return f'<img alt="{escape(alt)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    def row(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>\n"

    return f"<table>{row('th', header)}{''.join(row('td', cells) for cells in rows)}</table>"


def _size_plot(sizes: np.ndarray) -> str:
    """`sizes` is (n, 2) widths and heights."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4))
    figure.subplots_adjust(0.07, 0.15, 0.98, 0.92)
    scatter, histogram = figure.subplots(1, 2)
    scatter.plot(*sizes.T, ".", markersize=3, alpha=0.4)
    scatter.set(xlabel="box width (px)", ylabel="box height (px)", xlim=(0, None), ylim=(0, None))
    sides = np.sqrt(sizes.prod(1))
    histogram.hist(sides, 50, histtype="stepfilled")
    small, medium, large = np.histogram(sides, [0, 32, 96, np.inf])[0]
    histogram.set(xlabel="square root of the box's area (px)", ylabel="boxes", xlim=(0, None))
    histogram.set_title(f"{small} small (under 32), {medium} medium, {large} large (over 96)", fontsize=10)
    figure.savefig(content := io.BytesIO(), format="png")
    return _img(content.getvalue(), "png", "Box sizes")


def _thumbnail(sample: Sample) -> str:
    with open_image(sample.image) as image:
        content = cv2.imencode(".jpg", draw_boxes(image, sample.boxes, 320))[1].tobytes()
    caption = f"{sample.image.name}, {image.width}x{image.height}, boxes: {len(sample.boxes)}"
    return f"<figure>{_img(content, 'jpeg', caption)}<figcaption>{escape(caption)}</figcaption></figure>"


def write_page(path: Path, dataset: Dataset, result: dict[str, Any]) -> None:
    samples = dataset.split("all")
    boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in samples)])
    sizes = boxes[:, 2:] - boxes[:, :2]
    shown = np.unique(np.linspace(0, len(samples) - 1, min(len(samples), SHEET_IMAGES)).astype(int))
    title = escape(dataset.root.name + (" (simulated)" if dataset.simulated else ""))
    splits = [(name, split["images"], split["boxes"]) for name, split in result["splits"].items()]
    problems = [
        [problem[key].replace(f"{dataset.root}/", "") for key in ("kind", "file", "detail")]
        for problem in result["problems"]
    ]
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>',
        f"<h1>{title}</h1>",
        _table(["Split", "Images", "Boxes"], [*splits, ("all", result["images"], result["boxes"])]),
        _table(["Class", "Boxes"], result["boxes_by_class"].items()),
        f"<h2>Ship sizes</h2>{_size_plot(sizes)}" if len(sizes) else "",
        f"<h2>{len(shown)} of the images</h2>",
        f'<div class="sheet">{"".join(_thumbnail(samples[index]) for index in shown)}</div>',
        f"<h2>Problems: {len(problems)}</h2>",
        _table(["Kind", "File", "Detail"], problems) if problems else "",
    ]
    with atomic(path) as partial:
        partial.write_text("\n".join(parts), encoding="utf-8", errors="replace")
