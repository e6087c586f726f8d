"""Uniform regions that resemble each other: calm water, snow, holes and tiles without imagery."""

import re
import time

import numpy as np
import pytest
from scipy import ndimage

import deepscan
from deepscan.raster import decoder
from tests.detectors import BlobDetector
from tests.raster.test_nodata import X, Y, apply_jpeg_compression, measure_imaged_hectares
from tests.scenes import draw_boxes, shift_transform, write_raster

FOREST = draw_boxes([], 1000, 1000) * 2 + np.uint8([50, 70, 30])[:, None, None]
JPEG_OPTIONS = {"compress": "jpeg", "photometric": "ycbcr", "tiled": True}
WINDING_SHORE = 670 + 40 * np.sin(Y / 60) < X


def paint_region(mask, color, image=FOREST):
    return np.uint8(np.where(mask, np.reshape(color, (-1, 1, 1)), image))


@pytest.mark.parametrize("color", [(30, 55, 70), (245, 245, 245)])
@pytest.mark.parametrize("is_flat", [WINDING_SHORE, X >= 512], ids=["winding", "block edge"])
def test_calm_water_or_snow_in_jpeg_mosaic_is_imaged(tmp_path, color, is_flat):
    noise = np.random.default_rng(0).normal(0.5, 0.7, FOREST.shape) * is_flat
    image = np.uint8(paint_region(is_flat, color) + noise)
    assert measure_imaged_hectares(write_raster(tmp_path / "a.tif", image, **JPEG_OPTIONS)) == 1


def test_lake_is_imaged_after_conversion_from_jpeg(tmp_path):
    image = apply_jpeg_compression(paint_region(WINDING_SHORE, (30, 55, 70)), 75)
    assert measure_imaged_hectares(write_raster(tmp_path / "a.tif", image)) == 1


@pytest.mark.parametrize(("color", "expected_hectares"), [(255, 0.67), ((30, 55, 70), 1)])
def test_ambiguous_region_is_reported_in_hectares(tmp_path, caplog, color, expected_hectares):
    path = write_raster(tmp_path / "a.tif", paint_region(WINDING_SHORE, color), **JPEG_OPTIONS)
    detections = deepscan.predict_tile(path, model=BlobDetector())
    table = deepscan.summarize(detections, by=None)
    assert table["imaged_ha"][0] == pytest.approx(expected_hectares, abs=0.01)
    reported = [float(text) for text in re.findall(r"\(([\d.]+) ha\)", caplog.text)]
    assert reported == pytest.approx([0.33, 0.33], abs=0.03)  # By `predict_tile` and `summarize`.


@pytest.mark.parametrize(
    ("color", "options"),
    [(0, {}), (255, {"tiled": True}), ((34, 139, 34), {}), (0, JPEG_OPTIONS), (255, JPEG_OPTIONS)],
)
def test_holes_of_collar_color_are_nodata(tmp_path, color, options):
    is_nodata = (X >= 800) | (np.hypot(X - 250, Y - 250) < 110) | (np.hypot(X - 450, Y - 700) < 180)
    path = write_raster(tmp_path / "a.tif", paint_region(is_nodata, color), **options)
    assert measure_imaged_hectares(path) == 1 - is_nodata.mean()


def test_snow_with_animals_is_not_a_hole_in_white_collar(tmp_path):
    is_snow = (abs(X - 400) < 250) & (abs(Y - 500) < 250) & ((X % 60 > 8) | (Y % 60 > 8))
    path = write_raster(tmp_path / "a.tif", paint_region((X >= 800) | is_snow, 255))
    assert measure_imaged_hectares(path) == 0.8


@pytest.mark.parametrize("color", [0, 160, (255, 0, 255)])
@pytest.mark.parametrize("x", [1000, 3000], ids=["joined", "separate"])
def test_tile_entirely_of_collar_color_is_nodata(tmp_path, color, x):
    write_raster(tmp_path / "a.tif", paint_region(X >= 800, color))
    write_raster(tmp_path / "b.tif", paint_region(X >= 0, color), shift_transform(x, 0))
    assert measure_imaged_hectares(tmp_path) == 0.8


def test_small_shadows_of_collar_color_are_imaged(tmp_path):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=X.shape), 4)
    is_shadow = (noise > 1.5 * noise.std()) & (X < 700)
    path = write_raster(tmp_path / "a.tif", paint_region(is_shadow | (X >= 800), 0))
    assert measure_imaged_hectares(path) == 0.8


def test_collar_is_scanned_once_by_many_threads(tmp_path, monkeypatch):
    scans, scan_collars = [], decoder.scan_collars

    def record_scan(*args, **options):
        scans.append(args)
        time.sleep(0.2)  # Every other thread reaches the collar meanwhile.
        return scan_collars(*args, **options)

    monkeypatch.setattr(decoder, "scan_collars", record_scan)
    image = paint_region(np.hypot(X - 500, Y - 500) > 450, 0)
    path = write_raster(tmp_path / "a.tif", image, tiled=True)
    detections = deepscan.predict_tile(path, model=BlobDetector(), workers=8)
    deepscan.summarize(detections)
    deepscan.sample(detections, tmp_path / "check.gpkg")
    deepscan.plot(detections, output=tmp_path / "picture.png")
    assert len(scans) == 1
