"""Pictures of a model's detections: the worst misses, and an even sample of the other images."""

from collections.abc import Sequence

import cv2
import numpy as np

from sarprune.data.images import open_image
from sarprune.report.contents import Stage
from sarprune.report.detections import Outcome
from sarprune.report.markup import Html, join, picture, swatch, tag

SHOWN = 6
SIDE_PX = 384
KINDS = {"Found": "#22c55e", "Missed": "#f43f5e", "False alarm": "#fbbf24"}


def choose(outcomes: Sequence[Outcome]) -> tuple[list[Outcome], list[Outcome]]:
    """The images with the most ships missed and then the most false alarms; and others that have ships."""
    faults = [(len(outcome.missed), outcome.false_alarms) for outcome in outcomes]
    faulty = [index for index, counts in enumerate(faults) if any(counts)]
    worst = sorted(faulty, key=faults.__getitem__, reverse=True)[:SHOWN]
    others = [o for index, o in enumerate(outcomes) if index not in worst and len(o.sample.boxes)]
    return [outcomes[index] for index in worst], others[:: max(1, len(others) // SHOWN)][:SHOWN]


def outline(box: np.ndarray, margin: float, kind: str, note: str) -> Html:
    left, top, right, bottom = box.tolist()
    place = {
        "x": left - margin,
        "y": top - margin,
        "width": right - left + 2 * margin,
        "height": bottom - top + 2 * margin,
    }
    rounded = {name: round(value, 1) for name, value in place.items()}
    shape = "rect.dashed" if kind == "Missed" else "rect"
    return tag(shape, tag("title", f"{kind}: {note}"), stroke=KINDS[kind], **rounded)


def thumbnail(outcome: Outcome, stage: Stage) -> Html:
    sample, classes = outcome.sample, stage.card["classes"]
    with open_image(sample.image, stage.card["scaling"]) as image:
        width, height, pixels = image.width, image.height, image.overview(SIDE_PX)
    content = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 75])[1].tobytes()
    margin = max(width, height) / 200
    shown = zip(*(part[outcome.confident] for part in (*outcome.found, outcome.ships)), strict=True)
    boxes = [
        outline(box, margin, "Found" if ship >= 0 else "False alarm", f"{classes[label]} {score:.2f}")
        for box, score, label, ship in shown
    ]
    boxes += [outline(sample.boxes[i], margin, "Missed", classes[sample.labels[i]]) for i in outcome.missed]
    ships = len(sample.boxes)
    counts = f"{ships - len(outcome.missed)} of {ships} found, {outcome.false_alarms} false"
    overlay = tag("svg", *boxes, viewBox=f"0 0 {width} {height}")
    return tag(
        "figure",
        tag("div.shot", picture(content, "jpeg", f"{sample.image.name}: {counts}"), overlay),
        tag("figcaption", tag("b", sample.image.name), counts),
    )


def gallery(outcomes: Sequence[Outcome], stage: Stage) -> Html:
    worst, others = choose(outcomes)
    large = any(max(outcome.sample.size) > SIDE_PX / 2 for outcome in outcomes)
    sheet = "div.gallery" + ".large" * large
    rows = [
        join(tag("h3", title), tag(sheet, *(thumbnail(outcome, stage) for outcome in chosen)))
        for title, chosen in (("Evenly spaced images", others), ("The worst misses", worst))
        if chosen
    ]
    legend = tag("p.legend", *(swatch(colour, kind) for kind, colour in KINDS.items()))
    return join(*rows, legend, None if worst else tag("p", "No ship was missed, and no alarm was false."))
