import json
import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sarprune.data.formats import load_dataset, scan_dataset
from sarprune.data.formats.labels import MAX_LABEL_BYTES, enclosing_rotated
from sarprune.runtime.errors import SarpruneError
from tests.data import datasets as make
from tests.data.datasets import SHIPS, boxes_of, picture, put, stems, xml

DIALECTS = {
    **{f"voc-{shape}": partial(make.voc, shape=shape) for shape in make.VOC_SHAPES},
    "voc-beside": partial(make.voc, images=".", labels="."),
    **{f"coco-{shape}": partial(make.coco, shape=shape) for shape in make.COCO_SHAPES},
    "coco-string-ids": partial(make.coco, ident=lambda n: f"{n:06d}"),
    "coco-huge-ids": partial(make.coco, ident=lambda n: 10**25 + n),
    **{f"yolo-{shape}": partial(make.yolo, shape=shape) for shape in ("box", "obb", "polygon")},
    "yolo-beside": partial(make.yolo, images=".", labels="."),
    "dota": make.dota,
    "dota-header": partial(make.dota, header="imagesource:GF-3\ngsd:null\n"),
}
A, B, SEA = ({name: boxes} for name, boxes in SHIPS.items())
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_ships_however_it_was_saved(tmp_path, dialect):
    root = DIALECTS[dialect](tmp_path / "船 data é")
    for _ in ("clean", "from Windows"):
        dataset = load_dataset(root)
        assert (boxes_of(dataset.split("train")), dataset.classes, dataset.problems) == (SHIPS, ["ship"], [])
        for file in [file for file in root.rglob("*") if file.is_file()]:
            if file.suffix in (".txt", ".xml", ".json"):
                text = file.read_text().replace("\n", "\r\n\r\n").replace("ship", "Ship")
                put(file, f"\ufeff{text}\r\n")
            file.rename(file.with_suffix(file.suffix.upper()))
        put(root / "__MACOSX" / "._a.xml", b"\0\5")


@st.composite
def box(draw):
    x, y = draw(st.integers(0, 300)) / 4, draw(st.integers(0, 220)) / 4
    return (
        x,
        y,
        x + draw(st.integers(4, 320 - int(4 * x))) / 4,
        y + draw(st.integers(4, 240 - int(4 * y))) / 4,
    )


@seeded
@given(
    st.sampled_from(list(DIALECTS)),
    st.lists(box(), min_size=1, max_size=5, unique=True),
    st.text("ab é.船_-"),
)
def test_any_boxes_under_any_name_are_read_back(dialect, boxes, name):
    ships = {f"x{name[:20]}y": boxes}
    with tempfile.TemporaryDirectory() as root:
        assert boxes_of(load_dataset(DIALECTS[dialect](Path(root), ships)).split("train")) == ships


@seeded
@given(
    st.sampled_from(["voc-plain", "coco-plain", "yolo-box", "dota"]), st.floats(0, 1), st.binary(max_size=4)
)
def test_a_damaged_label_file_never_crashes_or_loses_a_ship_silently(dialect, place, junk):
    with tempfile.TemporaryDirectory() as root:
        DIALECTS[dialect](Path(root))
        file = min(f for f in Path(root).rglob("*.*") if f.suffix != ".png")
        content = file.read_bytes()
        cut = int(place * len(content))
        # These two leave a valid file: a row turned into a comment, and two boxes joined into a polygon.
        assume(b"#" not in junk and (dialect, content[cut : cut + 1]) != ("yolo-box", b"\n"))
        put(file, content[:cut] + junk + content[cut + 1 :])
        dataset = scan_dataset(Path(root))
        assert dataset.problems or dataset.summary()["boxes"] == 3


@seeded
@given(st.floats(1, 99), st.floats(1, 99), st.floats(-7, 7))
def test_a_rotated_box_becomes_the_box_around_its_corners(width, height, angle):
    corners = np.array([x * width + 1j * y * height for x in (-0.5, 0.5) for y in (-0.5, 0.5)])
    corners = corners * complex(math.cos(angle), math.sin(angle)) + (50 + 70j)
    expected = corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()
    assert enclosing_rotated(50, 70, width, height, angle) == pytest.approx(expected, abs=1e-9)


def test_ssdd_release_with_its_copies_by_split(tmp_path):
    make.voc(tmp_path)
    for split, ships in {"train": A | SEA, "test": B, "test_inshore": B}.items():
        make.voc(tmp_path, ships, images=f"JPEGImages_{split}", labels=f"Annotations_{split}")
        put(tmp_path / f"ImageSets/Main/{split}.txt", "\r\n".join(ships) + "\r\n\r\n")
    picture(tmp_path / "JPEGImages_BBox_GT/a.png")
    put(tmp_path / "ImageSets/Main/ship_train.txt", "a  1\nsea -1\n")
    dataset = load_dataset(tmp_path)
    assert stems(dataset) == {"train": ["a", "sea"], "test": ["b"], "test_inshore": ["b"]}
    assert not dataset.problems and len(dataset.split("all")) == 3


def test_hrsid_layout_and_one_of_its_files(tmp_path):
    for name, ships in {"train2017": A | SEA, "test2017": B, "train_test2017": SHIPS}.items():
        make.coco(tmp_path, ships, f"annotations/{name}.json", "JPEGImages")
    make.coco(tmp_path, B, "inshore_offshore/inshore.json", "JPEGImages")
    expected = {"train": ["a", "sea"], "test": ["b"], "train_test": ["a", "b", "sea"], "inshore": ["b"]}
    assert stems(load_dataset(tmp_path)) == expected
    # The other images hold ships, so they must not turn into background.
    assert stems(load_dataset(tmp_path / "annotations/test2017.json")) == {"test": ["b"]}


@pytest.mark.parametrize("kind", ["roboflow", "ultralytics", "coco", "voc"])
def test_split_folders_with_the_same_names_in_each(tmp_path, kind):
    for split, boxes in {"train": SHIPS["a"], "valid": SHIPS["b"], "test": []}.items():
        ships = {"1": boxes}
        if kind == "roboflow":
            make.yolo(tmp_path / split, ships)
            put(tmp_path / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: ['no']")
        elif kind == "ultralytics":
            make.yolo(tmp_path, ships, images=f"images/{split}", labels=f"labels/{split}")
        elif kind == "coco":
            make.coco(tmp_path / split, ships, "_annotations.coco.json", ".")
        else:
            make.voc(tmp_path / split, ships, images=".", labels=".")
    dataset = load_dataset(tmp_path)
    found = {name: boxes_of(split)["1"] for name, split in dataset.splits.items()}
    assert found == {"train": SHIPS["a"], "val": SHIPS["b"], "test": []}
    assert all(name in str(split[0].image.relative_to(tmp_path)) for name, split in dataset.splits.items())
    assert dataset.classes == ["no" if kind == "roboflow" else "ship"]


def test_data_yaml_elsewhere_with_lists_of_stale_paths(tmp_path):
    root = make.yolo(tmp_path / "sets" / "sar")
    put(root / "one.txt", "C:\\old\\images\\a.png\n./images/sea.png")
    put(root / "two.txt", "/old/images/b.png")
    file = put(
        tmp_path / "cfg/sar.yml", "path: ../sets/sar\ntrain: one.txt\nval: [two.txt]\ntest:\nnames: {0: Tug}"
    )
    dataset = load_dataset(file)
    assert (stems(dataset), dataset.classes) == ({"train": ["a", "sea"], "val": ["b"]}, ["tug"])


def test_unlabelled_images_are_background_only_among_labelled_ones(tmp_path):
    make.dota(tmp_path / "train", A)
    picture(tmp_path / "train/images/sea.png")
    picture(tmp_path / "test/images/secret.png")
    dataset = load_dataset(tmp_path)
    assert stems(dataset) == {"train": ["a", "sea"]}
    assert {problem.kind for problem in dataset.problems} == {"missing label", "unlabelled images"}


def test_trainval_and_unlisted_images(tmp_path):
    make.voc(tmp_path / "VOC2007")
    put(tmp_path / "VOC2007/ImageSets/Main/trainval.txt", "a.png\nb.png\ngone")
    put(tmp_path / "VOC2007/ImageSets/Main/val.txt", "b")
    dataset = load_dataset(tmp_path)
    assert stems(dataset) == {"train": ["a"], "val": ["b"], "trainval": ["a", "b"]}
    assert {problem.kind for problem in dataset.problems} == {"missing image", "unlisted image"}


def test_every_box_that_is_left_out_is_reported(tmp_path, capsys):
    odd = [(5, 5, 5, 9), (90, 5, 99, 9), (70, 50, 95, 70), (1, 1, 9, 9), (1, 1, 9, 9)]
    make.voc(tmp_path, {"a": odd})
    put(tmp_path / "Annotations/orphan.xml", xml(SHIPS["a"]))
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset.split("train")) == {"a": [(70, 50, 80, 60), (1, 1, 9, 9)]}
    assert dataset.summary()["boxes_left_out"] == 5
    warnings = capsys.readouterr().err
    assert all(word in warnings for word in ("orphan.xml", "no area", "outside", "repeats"))


def test_two_formats_are_ambiguous_until_one_is_named(tmp_path):
    make.yolo(make.voc(tmp_path, images="images"))
    with pytest.raises(SarpruneError, match=r"VOC in .*Annotations; YOLO in .*labels"):
        load_dataset(tmp_path)
    for labels in ("Annotations", "labels"):
        assert boxes_of(load_dataset(tmp_path / labels).split("train")) == SHIPS


def edited(**tables):
    return json.dumps(make.coco_document() | tables)


@pytest.mark.parametrize(
    ("dialect", "file", "content", "cause"),
    [
        ("voc-plain", "Annotations/a.xml", "<annotation><object>", "not well-formed"),
        ("voc-plain", "Annotations/a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotation/>', "entities"),
        ("voc-plain", "Annotations/a.xml", xml([("1,5", 2, 3, 4)]), "object 1 needs numbers"),
        ("voc-plain", "Annotations/a.xml", xml([("nan", 2, 3, 4)]), "object 1 needs numbers"),
        ("voc-plain", "Annotations/a.xml", xml(SHIPS["a"], name=""), "no <name>"),
        ("voc-plain", "Annotations/a.xml", xml(SHIPS["a"]).replace("bndbox", "oval"), "no complete"),
        ("voc-plain", "Annotations/a.xml", xml(SHIPS["a"], size=(160, 120)), "160x120, but that is 80x60"),
        ("voc-plain", "Annotations_2/a.xml", xml(SHIPS["b"]), "label it differently"),
        ("voc-plain", "JPEGImages/a.jpg", "", "could be for"),
        ("voc-plain", "JPEGImages/a.png", "<html>", "not a readable image"),
        ("yolo-box", "labels/a.txt", "0 40 30 20 10", "line 1 seems to be in pixels"),
        ("yolo-box", "labels/a.txt", "\n0 .5 .5 .1 .1 .9", "line 2 has 6 numbers. A sixth"),
        ("yolo-box", "labels/a.txt", "0 .5 .5 .1 .1".encode("utf-16"), "not UTF-8"),
        ("yolo-box", "data.yaml", "names: {1: ship}", "class 0, which has no name"),
        ("yolo-box", "data.yaml", "names:\n  0:", "must be a list of classes"),
        ("yolo-box", "data.yaml", "names: [", "not valid YAML"),
        ("dota", "labelTxt/a.txt", "1 2 3 4 5 6 7 8 ship 0 " * 2, "line 1 seems to hold two"),
        ("dota", "labelTxt/a.txt", "1 2 3 4 5 6 7 ship", "line 1 lacks"),
        ("coco-plain", "annotations/train2017.json", "{", "not valid JSON"),
        ("coco-plain", "annotations/train2017.json", "[]", "not COCO's"),
        ("coco-plain", "annotations/train2017.json", edited(categories=[]), "category_id 0"),
        ("coco-plain", "annotations/train2017.json", edited(images=[{"id": 1}, {"id": "1"}]), "share the id"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_names_its_cause(tmp_path, dialect, file, content, cause):
    put(DIALECTS[dialect](tmp_path) / file, content)
    with pytest.raises(SarpruneError, match=cause) as error:
        load_dataset(tmp_path)
    assert str(tmp_path) in str(error.value)


def test_a_label_file_past_the_limit_is_refused(tmp_path):
    with (make.voc(tmp_path) / "Annotations/a.xml").open("ab") as file:
        file.truncate(MAX_LABEL_BYTES + 1)
    with pytest.raises(SarpruneError, match="limit of 16 MiB"):
        load_dataset(tmp_path)


def test_folders_that_are_no_dataset(tmp_path):
    with pytest.raises(SarpruneError, match="does not exist"):
        load_dataset(tmp_path / "nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(SarpruneError, match="holds no VOC"):
        load_dataset(tmp_path)
    put(tmp_path / "val.json", edited())
    with pytest.raises(SarpruneError, match="none of their images"):
        load_dataset(tmp_path)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("folder", "images", "boxes", "without_images"),
    [
        ("ssdd", 1160, 2587, 0),
        ("dialects/voc_ssdd_rbox", 3, 13, 0),
        ("dialects/voc_ssdd_pseg", 3, 13, 0),
        ("dialects/voc_labelimg_sarship", 3, 10, 0),
        ("dialects/dota_ssdd", 3, 13, 0),
        ("dialects/roboflow_yolo_polygon", 4, 14, 0),
        ("dialects/coco_string_ids", 0, 0, 546),
        ("dialects/coco_rotated", 0, 0, 828),
    ],
)
def test_real_datasets_give_their_counts(real_data, folder, images, boxes, without_images):
    summary = scan_dataset(real_data / folder).summary()
    assert (summary["images"], summary["boxes"], summary["boxes_left_out"]) == (images, boxes, without_images)
