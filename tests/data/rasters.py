"""GeoTIFFs and speckle for tests."""

import warnings

import numpy as np


def write_tiff(path, pixels, description=None, scale=None, **profile):
    """`pixels` is (height, width) or (bands, height, width)."""
    import rasterio

    bands = pixels.reshape(-1, *pixels.shape[-2:])
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", driver="GTiff", dtype=bands.dtype, **shape, **profile) as raster:
            raster.write(bands)
            raster.set_band_description(1, description or "")
            raster.scales = [scale or 1] * len(bands)
    return path


def sea(height=128, width=128, ships=(), looks=4, seed=0):
    """Amplitude with a mean near 1, and ships at 20 to 60 times that."""
    rng = np.random.default_rng(seed)
    amplitude = np.sqrt(rng.standard_gamma(looks, (height, width), np.float32) / looks)
    for left, top, right, bottom in ships:
        amplitude[top:bottom, left:right] = rng.uniform(20, 60, (bottom - top, right - left))
    return amplitude
