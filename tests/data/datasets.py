"""Small datasets written the way that each tool writes them, independently of the package's writers."""

import json
import math

import cv2
import numpy as np

SIZE = (80, 60)
SHIPS = {"a": [(10, 20, 30, 28), (40, 5, 48, 35)], "b": [(1, 2, 21, 12)], "sea": []}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def picture(path, seed=None, size=SIZE):
    """A noise image that differs with the file's stem, unless `seed` is given."""
    rng = np.random.default_rng(list(path.stem.encode()) if seed is None else seed)
    pixels = rng.integers(1, 60, size[::-1], np.uint8)
    return put(path, cv2.imencode(path.suffix.lower(), pixels)[1].tobytes())


def diamond(box):
    """Four corners whose enclosing box is `box`."""
    x1, y1, x2, y2 = box
    x, y = x1 + (x2 - x1) / 4, y1 + (y2 - y1) / 4
    return [(x, y1), (x2, y), (x1 + x2 - x, y2), (x1, y1 + y2 - y)]


def turned(box):
    """Centre, width and height of the rectangle that is `box` after a quarter turn."""
    x1, y1, x2, y2 = box
    return (x1 + x2) / 2, (y1 + y2) / 2, y2 - y1, x2 - x1


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


VOC_SHAPES = {
    "plain": lambda b: tags(bndbox=tags(xmin=b[0], ymin=b[1], xmax=b[2], ymax=b[3])),
    "corners": lambda b: tags(
        rotated_bndbox="".join(tags(**{f"x{n}": x, f"y{n}": y}) for n, (x, y) in enumerate(diamond(b), 1))
    ),
    "rolabelimg": lambda b: tags(
        robndbox=tags(**dict(zip(("cx", "cy", "w", "h"), turned(b), strict=True)), angle=math.pi / 2)
    ),
    "polygon": lambda b: tags(segm="".join(tags(point=f"{x},{y}") for x, y in diamond(b))),
}


def xml(boxes, shape="plain", name="ship", size=SIZE):
    objects = "\n".join(tags(object=tags(name=name) + VOC_SHAPES[shape](box)) for box in boxes)
    return tags(annotation=tags(filename="stale", size=tags(width=size[0], height=size[1])) + objects)


def voc(root, ships=SHIPS, shape="plain", images="JPEGImages", labels="Annotations", name="ship"):
    for stem, boxes in ships.items():
        picture(root / images / f"{stem}.png")
        put(root / labels / f"{stem}.xml", xml(boxes, shape, name))
    return root


def yolo_row(box, shape="box", label=0):
    x, y, height, width = turned(box)
    points = {"box": [(x, y), (width, height)], "obb": diamond(box), "polygon": [*diamond(box), (x, y)]}[
        shape
    ]
    return f"{label} " + " ".join(f"{x / SIZE[0]} {y / SIZE[1]}" for x, y in points)


def yolo(root, ships=SHIPS, shape="box", images="images", labels="labels"):
    for stem, boxes in ships.items():
        picture(root / images / f"{stem}.png")
        put(root / labels / f"{stem}.txt", "\n".join(yolo_row(box, shape) for box in boxes))
    return root


def dota(root, ships=SHIPS, header=""):
    for stem, boxes in ships.items():
        picture(root / "images" / f"{stem}.png")
        rows = [" ".join(f"{x} {y}" for x, y in diamond(box)) + " ship 0\n" for box in boxes]
        put(root / "labelTxt" / f"{stem}.txt", header + "".join(rows))
    return root


COCO_SHAPES = {
    "plain": lambda b: {"bbox": [b[0], b[1], b[2] - b[0], b[3] - b[1]]},
    "degrees": lambda b: {"bbox": [*turned(b), -90]},
    "radians": lambda b: {"bbox": [*turned(b), math.pi / 2]},
    "polygon": lambda b: {"segmentation": [[value for point in diamond(b) for value in point]]},
}


def coco_document(ships=SHIPS, shape="plain", ident=lambda n: n):
    rows = [(n, box) for n, boxes in enumerate(ships.values()) for box in boxes]
    return {
        "images": [{"id": ident(n), "file_name": f"{stem}.png"} for n, stem in enumerate(ships)],
        "annotations": [
            {"id": ident(k), "image_id": ident(n), "category_id": 0} | COCO_SHAPES[shape](box)
            for k, (n, box) in enumerate(rows)
        ],
        "categories": [{"id": 7, "name": "unused"}, {"id": 0, "name": "ship"}],
    }


def coco(root, ships=SHIPS, file="annotations/train2017.json", images="images", **options):
    for stem in ships:
        picture(root / images / f"{stem}.png")
    put(root / file, json.dumps(coco_document(ships, **options), indent=1))
    return root


def boxes_of(samples):
    return {s.image.stem: [tuple(box) for box in s.boxes.astype(float).round(2).tolist()] for s in samples}


def stems(dataset):
    return {name: sorted(sample.image.stem for sample in split) for name, split in dataset.splits.items()}
