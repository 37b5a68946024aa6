"""The TIFF tags that OpenCV ignores. Without them it misreads many SAR files, and says nothing."""

import re
import struct
from typing import Any, Dict, Tuple

import numpy as np

from .pixels import UNITS

BITS, BANDS, SAMPLE_FORMAT, GDAL_METADATA, GDAL_NODATA = 258, 277, 339, 42112, 42113
TEXT, SHORT = 2, 3
BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
UNSIGNED, SIGNED, FLOAT = 1, 2, 3
READABLE = {
    (1, 8, UNSIGNED),
    (3, 8, UNSIGNED),
    (1, 16, UNSIGNED),
    (1, 16, SIGNED),
    (1, 32, FLOAT),
    (1, 64, FLOAT),
}
"""The bands, bits and formats for which JetPack 4.6's OpenCV gives the pixels that GDAL gives."""

Tags = Dict[int, Any]


def read_tags(content: bytes) -> Tags:
    """The first image's text tags, and the first value of each SHORT tag."""
    order = BYTE_ORDERS[content[:4]]
    tags: Tags = {}
    (start,) = struct.unpack_from(order + "I", content, 4)
    for index in range(struct.unpack_from(order + "H", content, start)[0]):
        entry = start + 2 + 12 * index
        tag, kind, count, offset = struct.unpack_from(order + "HHII", content, entry)
        if kind == TEXT:
            at = offset if count > 4 else entry + 8
            tags[tag] = content[at : at + count].strip(b"\0").decode(errors="replace")
        elif kind == SHORT:
            tags[tag] = struct.unpack_from(order + "H", content, offset if count > 2 else entry + 8)[0]
    return tags


def is_readable(tags: Tags) -> bool:
    return (tags.get(BANDS, 1), tags.get(BITS, 1), tags.get(SAMPLE_FORMAT, UNSIGNED)) in READABLE


def apply_tags(pixels: np.ndarray, tags: Tags, scaling: Dict[str, Any]) -> Tuple[np.ndarray, Dict[str, Any]]:
    """Honour GDAL's nodata, scale, offset and units. 8-bit pixels stay as they are."""
    items = dict(re.findall(r'role="(\w+)"[^>]*>([^<]*)<', tags.get(GDAL_METADATA, "")))
    scale, offset = np.float32(items.get("scale", 1)), np.float32(items.get("offset", 0))
    nodata = float(tags.get(GDAL_NODATA, "nan"))
    if pixels.dtype != np.uint8 and ((scale, offset) != (1, 0) or abs(nodata) > 0):
        pixels = np.where(pixels == nodata, np.float32("nan"), pixels * scale + offset)
    words = re.findall("[a-z]+", f"{items.get('unittype')} {items.get('description')}".lower())
    stated = [units for units in UNITS if units in words]
    if stated and scaling.get("units", "auto") == "auto":
        scaling = {**scaling, "units": stated[-1]}
    return pixels, scaling
