"""Generated rasters, and assertions on the detections in them."""

from contextlib import suppress

import numpy as np
import pytest
import rasterio
from affine import Affine

CRS = "EPSG:32617"
TRANSFORM = Affine(0.1, 0, 400_000, 0, -0.1, 3_280_000)
BOX_COLUMNS = ["xmin", "ymin", "xmax", "ymax"]
#: Inside a window, across a seam, on a four-window corner, and near two edges.
SQUARES = [
    (10, 20, 30, 40),
    (360, 100, 420, 160),
    (740, 740, 800, 800),
    (100, 1100, 150, 1150),
    (1120, 500, 1170, 560),
]
RED = (240, 60, 40)


def draw_boxes(boxes=(), width=1200, height=1200, seed=0):
    """Return 3 x height x width uint8 dark noise, with each of `boxes` in bright red."""
    image = np.random.default_rng(seed).integers(10, 40, (3, height, width), np.uint8)
    for x0, y0, x1, y1 in boxes:
        image[:, y0:y1, x0:x1] = np.array(RED)[:, None, None]
    return image


def write_raster(path, image, transform=TRANSFORM, crs=CRS, colors=None, mask=None, **options):
    """Save bands x height x width, by default as a GeoTIFF at 0.1 m. Returns the path as text."""
    count, height, width = image.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"driver": "GTiff", "crs": crs, "transform": transform, **options}
    with rasterio.open(
        path, "w", width=width, height=height, count=count, dtype=image.dtype, **options
    ) as file:
        if colors:
            file.colorinterp = [rasterio.enums.ColorInterp[name] for name in colors]
        file.write(image)
        if mask is not None:
            file.write_mask(mask)
    return str(path)


def shift_transform(x, y):
    """Return `TRANSFORM` translated by (`x`, `y`) pixels."""
    return Affine(0.1, 0, 400_000 + x / 10, 0, -0.1, 3_280_000 - y / 10)


def assert_boxes(frame, expected, tolerance=1.0):
    """Assert that `frame` has the `expected` boxes, in any order, within `tolerance` pixels."""
    actual = frame[BOX_COLUMNS].to_numpy()
    expected = np.asarray(expected).astype(float).reshape(-1, 4)
    assert len(actual) == len(expected), f"{actual.tolist()} is not {expected.tolist()}"
    if len(actual):
        distance = np.abs(actual[:, None] - expected).max(axis=2)
        assert distance.min(axis=0).max() <= tolerance, (
            f"{actual.tolist()} is not {expected.tolist()}"
        )


def generate_boxes(seed, count, width=1200, height=1200, sides=(8, 60)):
    """Return up to `count` random boxes, at least three pixels apart."""
    rng, boxes = np.random.default_rng(seed), []
    for _ in range(count):
        w, h = np.minimum(rng.integers(*sides, 2), (width - 1, height - 1))
        x, y = rng.integers(0, width - w), rng.integers(0, height - h)
        if not any(
            x < c + 3 and a < x + w + 3 and y < d + 3 and b < y + h + 3 for a, b, c, d in boxes
        ):
            boxes.append((int(x), int(y), int(x + w), int(y + h)))
    return boxes


def create_symlink(path, target):
    """Make `path` a symbolic link, or skip the test. Windows lets few users make one."""
    with suppress(OSError):
        path.symlink_to(target, target_is_directory=target.is_dir())
    if not path.is_symlink():
        pytest.skip("needs symbolic links")
