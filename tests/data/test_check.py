from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from sarprune.data.check import check_dataset
from tests.data.datasets import SHIPS, picture, put, voc, xml


def test_every_problem_is_listed_with_its_file(tmp_path):
    fleet = [(x, 5, x + 4, 9) for x in range(0, 70, 6)]
    names = ["cut", "blank", "twin", "typo", "odd", "s__0_0", "s__9_0", "bad"]
    root = voc(tmp_path / "data", {"a": fleet} | dict.fromkeys(names, SHIPS["b"]))
    images, labels = root / "JPEGImages", root / "Annotations"
    put(images / "cut.png", (images / "cut.png").read_bytes()[:999])
    put(images / "blank.png", cv2.imencode(".png", np.zeros((60, 80), np.uint8))[1].tobytes())
    put(images / "twin.png", (images / "a.png").read_bytes())
    picture(images / "bare.png")
    put(labels / "orphan.xml", xml([]))
    put(labels / "bad.xml", "<annotation>")
    put(labels / "typo.xml", xml(SHIPS["b"], name="shlp"))
    put(labels / "odd.xml", xml([(5, 5, 5, 9), (90, 5, 99, 9)]))
    put(root / "ImageSets/Main/test.txt", "twin\ns__9_0")
    result = check_dataset(root)
    assert {(problem["kind"], Path(problem["file"]).stem) for problem in result["problems"]} == {
        ("unreadable image", "cut"),
        ("unreadable labels", "bad"),
        ("blank image", "blank"),
        ("missing label", "bare"),
        ("orphan label", "orphan"),
        ("degenerate box", "odd"),
        ("outside box", "odd"),
        ("stray class", "typo"),
        ("duplicate", "twin"),
        ("leak", "twin"),
        ("scene leak", "s__9_0"),
    }
    assert (result["images"], result["boxes"], result["classes"]) == (7, 16, ["ship", "shlp"])


def test_names_stay_text_in_the_page(tmp_path):
    voc(tmp_path / "<i>", {'"><b>': [(5, 5, 5, 9), (1, 1, 9, 9)]}, name="&lt;script&gt;")
    check_dataset(tmp_path / "<i>", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert not any(tag in page for tag in ("<i>", "<b>", "<script"))
    assert "&lt;script&gt;" in page and "image/png" in page and "image/jpeg" in page


@pytest.mark.real_data
def test_ssdd_has_ten_leaks(real_data):
    kinds = Counter(problem["kind"] for problem in check_dataset(real_data / "ssdd")["problems"])
    assert kinds == {"leak": 10, "duplicate": 26}
