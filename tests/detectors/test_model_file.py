import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from sarprune.detectors import load_model, restore_module, save_model
from sarprune.runtime.errors import SarpruneError
from tests.detectors.models import small_detector


@pytest.fixture(scope="module")
def model():
    return small_detector()


@pytest.fixture
def path(model, tmp_path):
    save_model(model, tmp_path / "my model.safetensors")
    return tmp_path / "my model.safetensors"


def edit_header(path, change):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["sarprune"])
    change(header)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"sarprune": json.dumps(header)})


def test_weights_and_card_come_back_exactly(model, path):
    loaded = load_model(str(path))
    assert loaded.card == model.card and not loaded.training
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"not a model",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ],
    ids=["empty", "text", "truncated", "one-bit"],
)
def test_a_damaged_file_is_named(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SarpruneError, match=r"my model\.safetensors is damaged"):
        load_model(path)


def test_another_programs_file_is_refused(path):
    save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(SarpruneError, match="not this kind of model file"):
        load_model(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SarpruneError, match=r"gone\.safetensors does not exist"):
        load_model(tmp_path / "gone.safetensors")


def test_a_newer_format_asks_for_an_upgrade(path):
    edit_header(path, lambda header: header.update(format=header["format"] + 1))
    with pytest.raises(SarpruneError, match="Upgrade sarprune"):
        load_model(path)


@pytest.mark.parametrize(
    ("card", "message"),
    [({"family": "yolo99"}, "no detector family 'yolo99'"), ({"config": {"spp": False}}, "disagree about")],
)
def test_a_card_that_does_not_describe_the_weights_is_refused(path, card, message):
    edit_header(path, lambda header: header["card"].update(card))
    with pytest.raises(SarpruneError, match=message):
        load_model(path)


def test_your_own_module_shrinks_to_the_saved_widths(tmp_path):
    def network(width):
        depthwise = nn.Conv2d(width, width, 3, groups=width)
        return nn.Sequential(nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), depthwise, nn.Conv2d(width, 2, 1))

    small, x = network(3).eval(), torch.rand(1, 1, 8, 8)
    save_model(small, tmp_path / "own.safetensors")
    torch.testing.assert_close(restore_module(network(8), tmp_path / "own.safetensors")(x), small(x))
