import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch

from sarprune.deploy import predictor as predictors
from sarprune.deploy.export import example_input, export_onnx
from sarprune.deploy.predictor import load_predictor, open_detector, resolve_model, torch_predictor
from sarprune.runtime.errors import SarpruneError
from tests.deploy.squares import picture, squares


@pytest.fixture(scope="module")
def onnx_file(tmp_path_factory):
    model, path = squares(), tmp_path_factory.mktemp("onnx") / "squares.onnx"
    export_onnx(model, example_input(model.card), path, card=model.card)
    return path


def check_boxes(predictor):
    """Images of several sizes come back in order, each in its own pixels."""
    images, expected = [], []
    for seed in range(7):
        (pixels, boxes), zoom = picture(seed), 1 + seed % 3
        images.append(cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST)[..., None])
        expected.append(sorted((boxes * zoom).tolist()))
    np.testing.assert_allclose(
        [sorted(found.boxes.tolist()) for found in predictor(images)], expected, atol=1e-3
    )
    assert predictor([]) == []


@pytest.mark.parametrize("threads", [1, 3])
def test_onnx(onnx_file, monkeypatch, threads):
    monkeypatch.setattr(predictors, "cpu_threads", lambda: threads)
    check_boxes(load_predictor(onnx_file))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorch(device):
    model = squares().train()
    predictor = torch_predictor(model, device)
    predictor.batch_size = 3
    check_boxes(predictor)
    assert model.training and model.head.weight.is_cpu


def test_onnx_prediction_loads_neither_torch_nor_onnx(onnx_file):
    code = (
        "import sys, numpy; from sarprune.deploy.predictor import load_predictor;"
        "load_predictor(sys.argv[1])([numpy.zeros((9, 9, 1), 'uint8')]);"
        "print([name for name in ('torch', 'onnx') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, onnx_file], text=True) == "[]\n"


def test_a_shipped_model_is_found_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(predictors, "SHIPPED", tmp_path)
    for suffix in (".onnx", ".safetensors"):
        (tmp_path / f"tiny{suffix}").touch()
        assert resolve_model("tiny", suffix) == tmp_path / f"tiny{suffix}"
    with pytest.raises(SarpruneError, match=r"no such model file.*or tiny"):
        resolve_model("tinny")


def test_bad_files_are_explained(onnx_file, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(onnx_file.read_bytes()[:500])
    (tmp_path / "stray.engine").touch()
    export_onnx(torch.nn.ReLU(), torch.zeros(1), tmp_path / "foreign.onnx", simplify=False)
    for name, words in {
        "cut.onnx": "does not load",
        "foreign.onnx": "classes",
        "stray.engine": "manifest",
    }.items():
        with pytest.raises(SarpruneError, match=f"{name}.*{words}"):
            load_predictor(tmp_path / name)
    with pytest.raises(SarpruneError, match="is an exported model"):
        open_detector(onnx_file)
    with pytest.raises(SarpruneError, match="runs on the CPU"):
        load_predictor(onnx_file, "cuda")


def test_bad_arguments_are_explained(onnx_file):
    predictor = load_predictor(onnx_file)
    for image in (np.zeros((9, 9, 1), np.float32), np.zeros((9, 9), np.uint8), np.zeros((0, 9, 1), np.uint8)):
        with pytest.raises(SarpruneError, match="uint8 pixels"):
            predictor([image])
    with pytest.raises(SarpruneError, match="between 0 and 1"):
        predictor([], conf=25)
    with pytest.raises(SarpruneError, match="cannot use the device"):
        torch_predictor(squares(), "cuda:99")
