"""Collar detection: untagged collars are nodata, and uniform ground is not."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import deepscan
from tests.detectors import BlobDetector
from tests.scenes import assert_boxes, draw_boxes, shift_transform, write_raster

ANIMALS = [(x, y, x + 12, y + 12) for x in range(44, 1000, 100) for y in range(44, 1000, 100)]
Y, X = np.mgrid[:1000, :1000]


def measure_imaged_hectares(source, **settings):
    """Return the imaged area of a prediction on `source`, as a `pytest.approx`."""
    detections = deepscan.predict_tile(source, model=BlobDetector(), **settings)
    return pytest.approx(deepscan.summarize(detections, by=None)["imaged_ha"].sum(), abs=0.004)


@pytest.mark.parametrize("options", [{}, {"tiled": True}, {"nodata": 255}])
@pytest.mark.parametrize("background", [0, 255])
def test_uniform_background_with_objects_is_not_a_collar(tmp_path, caplog, background, options):
    image = np.where(draw_boxes(ANIMALS, 1000, 1000)[:1] > 200, abs(background - 220), background)
    path = write_raster(tmp_path / "a.tif", np.uint8(image.repeat(3, 0)), **options)
    detections = deepscan.predict_tile(
        path, model=BlobDetector(), transform=lambda x: (x - background / 255).abs()
    )
    assert deepscan.summarize(detections)["count_per_ha"][0] == pytest.approx(100, rel=0.002)
    assert f"fill={background}" in caplog.text


@pytest.mark.parametrize("options", [{}, {"tiled": True, "blockxsize": 64, "blockysize": 64}])
def test_interior_black_region_is_imagery_unless_collar_is_black(tmp_path, options):
    image = draw_boxes([], 1000, 1000)
    image[:, 300:900, 300:700] = 0
    assert measure_imaged_hectares(write_raster(tmp_path / "lake.tif", image, **options)) == 1
    image[:, :, 800:] = 0
    path = write_raster(tmp_path / "both.tif", image, **options)
    assert measure_imaged_hectares(path) == 0.56
    assert measure_imaged_hectares(path, fill=None) == 1
    assert measure_imaged_hectares(path, fill=0) == 0.56
    assert deepscan.inspect(path)["hectares"][0] == pytest.approx(0.56, abs=0.004)


@pytest.mark.parametrize("gain", [1.8, 2.4])
def test_overexposed_color_scene_is_not_a_collar(tmp_path, gain):
    illumination = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(1000, 1000)), 18)
    image = (
        (140 + 45 * illumination / illumination.std())
        * np.array([1, 1.1, 0.85])[:, None, None]
        * gain
    )
    assert (image > 255).all(axis=0).mean() > 0.15
    assert (
        measure_imaged_hectares(write_raster(tmp_path / "a.tif", np.uint8(image.clip(1, 255)))) == 1
    )


def apply_jpeg_compression(image, quality):
    pil_image = Image.fromarray(np.uint8(image.transpose(1, 2, 0)))
    buffer = io.BytesIO()
    pil_image.save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer)).transpose(2, 0, 1)


@pytest.mark.parametrize("quality", [None, 90, 70])
@pytest.mark.parametrize("color", [0, 255, 254, 160, (255, 0, 255), (0, 0, 255)])
def test_collar_is_detected_in_any_color_and_jpeg_quality(tmp_path, color, quality):
    is_collar = abs(X - 500) + abs(Y - 500) > 600
    image = np.where(is_collar, np.reshape(color, (-1, 1, 1)), draw_boxes([], 1000, 1000) + 60)
    path = write_raster(
        tmp_path / "a.tif", apply_jpeg_compression(image, quality) if quality else np.uint8(image)
    )
    assert measure_imaged_hectares(path) == 1 - is_collar.mean()
    if not quality:
        (record,) = deepscan.predict_tile(path, model=BlobDetector()).attrs["rasters"].values()
        assert np.array_equal(record["fill"]["value"], [color])


def test_uniform_ground_of_natural_color_is_not_a_collar(tmp_path, caplog):
    lawn = np.full((3, 1000, 1000), 30, np.uint8)
    assert measure_imaged_hectares(write_raster(tmp_path / "empty.tif", lawn)) == 1
    lawn[0, 300:600, 300:600] = 220
    assert measure_imaged_hectares(write_raster(tmp_path / "roof.tif", lawn)) == 1
    water = np.array([40, 60, 70])[:, None, None] + X // 300
    lake = apply_jpeg_compression(np.where(X < 700, water, draw_boxes([], 1000, 1000) * 5), 70)
    assert measure_imaged_hectares(write_raster(tmp_path / "lake.tif", lake)) == 1
    assert not caplog.text


@pytest.mark.parametrize("seed", range(6))
def test_overexposed_grayscale_scene_is_not_a_collar(seed):
    rng = np.random.default_rng(seed)
    illumination = ndimage.gaussian_filter(rng.normal(size=(1000, 1000)), 10 + 8 * seed)
    image = (140 + 45 * illumination / illumination.std()) * rng.uniform(1.5, 2.4)
    report = deepscan.inspect(np.uint8(image.clip(1, 255))[None], image_gsd=0.1)
    assert report["hectares"][0] == pytest.approx(1)


@pytest.mark.parametrize(
    "box",
    [(200, 0, 330, 30), (100, 0, 420, 20), (0, 0, 130, 40), (0, 0, 130, 130), (570, 100, 600, 290)],
)
def test_white_object_on_raster_edge_is_detected(box):
    image = draw_boxes([], 600, 400)
    image[:, box[1] : box[3], box[0] : box[2]] = 255
    assert_boxes(deepscan.predict_tile(image, model=BlobDetector()), [box])


def test_collar_spanning_joined_tiles_is_detected_and_recorded(tmp_path):
    image = np.where(X + Y < 700, np.uint8(255), draw_boxes([], 1000, 1000))
    for x in range(0, 1000, 250):
        for y in range(0, 1000, 250):
            write_raster(
                tmp_path / f"{x}-{y}.tif", image[:, y : y + 250, x : x + 250], shift_transform(x, y)
            )
    assert measure_imaged_hectares(tmp_path) == 0.755
    record = deepscan.predict_tile(tmp_path, model=BlobDetector()).attrs["rasters"][
        str(tmp_path / "0-0.tif")
    ]
    assert record["fill"] == {
        "value": [255],
        "basis": "inferred",
        "reason": "a collar of 255 is fill",
    }


@pytest.mark.parametrize(
    ("value", "gain"), [(0, np.uint8(1)), (9999, np.uint16(8)), (65535, np.uint16(8))]
)
def test_collar_with_ragged_edge_is_detected(tmp_path, value, gain):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=X.shape), 3)
    is_imagery = np.hypot(X - 500, Y - 500) + 40 * noise / noise.std() < 380
    path = write_raster(
        tmp_path / "a.tif", np.where(is_imagery, draw_boxes([], 1000, 1000) * gain, value)
    )
    assert deepscan.inspect(path)["hectares"][0] == pytest.approx(is_imagery.mean(), abs=0.03)


@pytest.mark.parametrize(("value", "is_imagery"), [(0, X + Y < 100), (9999, X + Y >= 100)])
def test_small_corner_of_imagery_or_sentinel_is_measured(tmp_path, value, is_imagery):
    image = np.where(is_imagery, draw_boxes([], 1000, 1000) * np.uint16(8), value)
    assert measure_imaged_hectares(write_raster(tmp_path / "a.tif", image)) == is_imagery.mean()
