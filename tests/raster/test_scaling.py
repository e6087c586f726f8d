"""White point estimation: a scene gives the same count at any gain and in any dtype."""

import numpy as np
import pytest
import rasterio

import deepscan
from deepscan.demo import draw_forest
from tests.detectors import BlobDetector
from tests.scenes import assert_boxes, draw_boxes, write_raster


def add_outliers(image, value, side):
    image = image.copy()
    image[:, 100 : 100 + side, 150 : 150 + side] = value
    return image


def add_collar(image, value):
    return np.pad(image, ((0, 0), (0, 0), (0, 300)), constant_values=value)


ENCODINGS = {
    "a glint": lambda x: add_outliers(np.float32(x / 255), 2.1, 2),
    "a peak of 3": lambda x: np.float32(x / 85),
    "a peak of 0.07": lambda x: np.float32(x / 3600),
    "hot pixels": lambda x: add_outliers(np.uint16(x * 15.7), 65535, 4),
    "past 12 bits": lambda x: np.uint16(x * 16.5),
    "reflectance and a roof": lambda x: add_outliers(
        np.uint16(300 + x * 4.7), 9000, x.shape[1] // 12
    ),
    "a collar of 9999": lambda x: add_collar(np.uint16(x * 6), 9999),
    "a collar of 32767": lambda x: add_collar(np.int16(x * 6), 32767),
    "a collar of -9999": lambda x: add_collar(np.int16(x * 6), -9999),
    "a collar of 3.4e38": lambda x: add_collar(np.float32(x / 700), 3.4e38),
}


@pytest.fixture(scope="module", params=["drawn", "real"])
def forest(request, tmp_path_factory):
    """The pixels as floats, and the detection count of the 8-bit image for each raster width."""
    if request.param == "real":
        path = next((request.getfixturevalue("shared") / "data/neon/test").glob("*YELL*.png"))
    else:
        path = tmp_path_factory.mktemp("forest") / "forest.tif"
        draw_forest(path, side=760)
    with rasterio.open(path) as dataset:
        pixels = dataset.read([1, 2, 3], window=((0, 1100), (0, 1100)))
    images = pixels, add_collar(pixels, 0)  # A wider raster has a different window grid.
    counts = {x.shape[2]: len(deepscan.predict_tile(x, image_gsd=0.1)) for x in images}
    return pixels.astype(float), counts


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_count_and_area_are_invariant_to_encoding(tmp_path, forest, encoding):
    pixels, counts = forest
    image = ENCODINGS[encoding](pixels)
    detections = deepscan.predict_tile(write_raster(tmp_path / "a.tif", image))
    assert len(detections) == pytest.approx(counts[image.shape[2]], rel=0.1)
    white_points = deepscan.inspect([image, image[..., : pixels.shape[2]]])["white"]
    assert white_points[0] == pytest.approx(white_points[1], rel=0.005)
    hectares = deepscan.summarize(detections)["imaged_ha"].sum()
    assert hectares == pytest.approx(pixels[0].size / 1e6, rel=0.005)


@pytest.mark.parametrize(
    ("encode", "expected_white_point"),
    [
        (np.uint16, 255),
        (np.int32, 255),
        (np.float32, 255),
        (lambda x: x / 255, 1),
        (lambda x: np.uint16(x) * 257, 65535),
        (lambda x: np.uint16(x) * 256, 65280),
    ],
)
def test_8_bit_values_in_wider_dtype_keep_8_bit_white_point(encode, expected_white_point):
    dark_image = draw_boxes([(10, 10, 40, 40)], 200, 200) // 2
    assert deepscan.inspect(encode(dark_image))["white"][0] == expected_white_point


@pytest.mark.parametrize("side", [600, 1600])
@pytest.mark.parametrize("sea_level", [90, 700, 9000])
def test_low_contrast_scene_detects_objects_but_not_noise(tmp_path, caplog, side, sea_level):
    image = np.random.default_rng(0).normal(sea_level, sea_level / 6, (3, side, side)).clip(1)
    assert deepscan.predict_tile(np.uint16(image * 3), model=BlobDetector()).empty
    birds = [(x, 2 * x, x + 8, 2 * x + 6) for x in range(20, 280, 40)]
    for x0, y0, x1, y1 in birds:
        image[:, y0:y1, x0:x1] = 5 * sea_level
    assert_boxes(
        deepscan.predict_tile(
            write_raster(tmp_path / "a.tif", np.uint16(image)), model=BlobDetector(level=0.7)
        ),
        birds,
    )
    assert "value_scale" in caplog.text


def test_16_bit_snow_with_dark_objects_is_scaled_to_white():
    image = np.random.default_rng(0).normal(3000, 40, (3, 400, 400))
    image[:, 100:120, 100:120] = 400
    detections = deepscan.predict_tile(
        np.uint16(image), model=BlobDetector(), transform=lambda x: 1 - x
    )
    assert_boxes(detections, [(100, 100, 120, 120)])


@pytest.mark.parametrize("illumination", ["swell", "haze", "glitter"])
def test_uneven_illumination_is_not_stretched_into_objects(illumination):
    rng, x = np.random.default_rng(0), np.arange(600)
    glitter = 600 * (rng.random((600, 600)) < 0.02)
    offsets = {"swell": 120 * np.sin(x / 15), "haze": x / 2, "glitter": glitter}[illumination]
    image = np.array([200, 300, 400])[:, None, None] + offsets + rng.normal(0, 15, (3, 600, 600))
    image[:, 100:110, 100:110] = 4000
    assert_boxes(
        deepscan.predict_tile(np.uint16(image), model=BlobDetector()), [(100, 100, 110, 110)]
    )


def test_low_gain_within_8_bit_range_warns(forest, caplog):
    deepscan.predict_tile(np.uint16(forest[0] / 2), image_gsd=0.1)
    assert not caplog.text
    deepscan.predict_tile(np.uint16(forest[0] / 5), image_gsd=0.1)
    assert "value_scale" in caplog.text
