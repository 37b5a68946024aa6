import struct
import zlib

import cv2
import numpy as np
import pytest

from sarprune.data.images import image_size, open_image, read_image
from sarprune.runtime.errors import SarpruneError
from sarprune.runtime.pixels import to_8bit
from tests.data.datasets import picture, put
from tests.data.rasters import sea, write_tiff

SCENE = (sea(96, 128, [(40, 50, 70, 58)]) * 90).astype(np.uint16)
EXPECTED = to_8bit(SCENE)


def close(path, expected=EXPECTED):
    return np.abs(read_image(path).astype(int) - expected).max() <= 1


def test_16_bit_png_and_tiff_agree_whatever_their_suffix(tmp_path):
    assert close(put(tmp_path / "船.tif", cv2.imencode(".png", SCENE)[1].tobytes()))
    assert close(write_tiff(tmp_path / "é.png", SCENE, compress="deflate"))
    assert image_size(tmp_path / "船.tif") == image_size(tmp_path / "é.png") == (128, 96)


def test_tiff_metadata_is_followed(tmp_path):
    assert close(write_tiff(tmp_path / "a.tif", SCENE.astype(np.float32) ** 2, description="Intensity_VV"))
    assert close(write_tiff(tmp_path / "b.tif", (2000 * np.log10(SCENE / 1e3)).astype(np.int16), scale=0.01))
    padding = ((0, 0), (0, 128))
    padded = write_tiff(tmp_path / "c.tif", np.pad(SCENE, padding, constant_values=65535), nodata=65535)
    assert close(padded, np.pad(EXPECTED, (*padding, (0, 0))))


def test_colour_is_grey_alike_in_tiff_and_png(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 255, (3, 20, 30), np.uint8)
    png = put(tmp_path / "a.png", cv2.imencode(".png", rgb[::-1].transpose(1, 2, 0))[1].tobytes())
    assert close(write_tiff(tmp_path / "a.tif", rgb), read_image(png))
    assert read_image(png, 3).shape == (20, 30, 3)


def test_windows_share_the_scenes_stretch(tmp_path):
    scene = (sea(1500, 1500, looks=1) * np.linspace(60, 200, 1500)).astype(np.uint16)
    with open_image(write_tiff(tmp_path / "a.tif", scene)) as image:
        assert (image.read((1400, 7, 1500, 90)) == to_8bit(scene)[7:90, 1400:, 0]).all()
        assert image.overview(100).shape == (100, 100)


def test_a_swath_that_the_samples_miss_is_found(tmp_path):
    scene = np.zeros((3000, 800), np.uint16)
    scene[80:176, :128] = SCENE
    assert np.median(read_image(write_tiff(tmp_path / "a.tif", scene))[80:176, :128]) == pytest.approx(
        21, abs=2
    )


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_cut_short_is_refused(tmp_path, suffix, share):
    path = write_tiff(tmp_path / "a.tif", SCENE) if suffix == ".tif" else picture(tmp_path / f"a{suffix}")
    put(path, path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(SarpruneError, match=rf"a\{suffix}: it is not a readable image"):
        read_image(path)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    import rasterio

    content = picture(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + content[24:29]
    put(tmp_path / "a.png", content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    shape = {"width": 200000, "height": 200000, "count": 1, "dtype": "uint8", "blockysize": 1000}
    rasterio.open(
        tmp_path / "a.tif", "w", sparse_ok=True, transform=rasterio.Affine.scale(2), **shape
    ).close()
    for name in ("a.png", "a.tif"):
        with pytest.raises(SarpruneError, match="more than the limit"):
            read_image(tmp_path / name)
