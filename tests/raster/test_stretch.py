"""The linear stretch: what the model receives for outliers, offsets, temperatures and tiles."""

import json

import numpy as np
import pandas as pd
import pytest
import rasterio
from scipy import ndimage

import deepscan
from deepscan.errors import SettingsError
from deepscan.io.sidecar import parse_recorded_overrides
from tests.detectors import BlobDetector
from tests.prediction.test_classify import BandClassifier
from tests.scenes import shift_transform, write_raster
from tests.training.test_datasets import build_dataset, load_samples

SIDE = 200


def generate_noise(shape, sigma, seed=0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return noise / noise.std()


def generate_ground(width=SIDE):
    """Return 3 x `SIDE` x `width` textured reflectances, in units of 0.0001."""
    return 900 * np.exp(0.25 * generate_noise((3, SIDE, width), (1, 4, 4)))


def write_encoded_raster(path, reflectance, scales, offsets, **options):
    scales, offsets = np.broadcast_to(scales, 3), np.broadcast_to(offsets, 3)
    stored = (reflectance / 1e4 - offsets[:, None, None]) / scales[:, None, None]
    with rasterio.open(write_raster(path, np.uint16(stored.round()), **options), "r+") as dataset:
        dataset.scales, dataset.offsets = scales.tolist(), offsets.tolist()
    return path


def capture_first_window(source, patch_size=SIDE, **settings):
    batches = []

    def record_batch(batch):
        batches.append(batch.numpy().copy())
        return batch * 0

    deepscan.predict_tile(
        source, model=BlobDetector(), transform=record_batch, patch_size=patch_size, **settings
    )
    return batches[0][0]


@pytest.mark.parametrize("fraction", [0.07, 0.4])
@pytest.mark.parametrize("gain", [12, 4, 0.15])
@pytest.mark.parametrize("is_textured", [False, True])
def test_bright_or_dark_minority_does_not_move_white_point(fraction, gain, is_textured):
    ground = generate_ground()
    minority = generate_ground(round(SIDE * fraction / (1 - fraction)))
    minority = gain * (minority if is_textured else 900 + minority / 50)
    images = [np.uint16(ground), np.uint16(np.dstack([ground, minority]))]
    expected, actual = deepscan.inspect(images)["white"]
    assert actual == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("value", [150, 9000])
def test_textured_ground_is_exposed_beside_larger_lake_or_snowfield(value):
    ground = generate_ground()
    uniform = np.random.default_rng(0).normal(value, value / 30, (3, SIDE, 2 * SIDE))
    images = [np.uint16(ground), np.uint16(np.dstack([ground, uniform]))]
    expected, actual = deepscan.inspect(images)["white"]
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("scales", "offsets"),
    [(1e-4, -0.1), (2.75e-5, -0.2), ([1e-4, 2e-5, 5e-5], [0, -0.2, -0.1]), (-1e-4, 1)],
)
def test_scale_and_offset_tags_are_applied(tmp_path, scales, offsets):
    ground = generate_ground()
    path = write_encoded_raster(tmp_path / "a.tif", ground, scales, offsets)
    expected = capture_first_window(np.uint16(ground))
    assert np.abs(capture_first_window(path) - expected).max() < 0.01
    with rasterio.open(path, "r+") as in_memory:
        assert np.abs(capture_first_window(in_memory) - expected).max() < 0.01


def test_value_offset_sets_black_point_and_is_recorded(tmp_path):
    ground = np.uint16(generate_ground())
    path = write_raster(tmp_path / "a.tif", ground + 1000)
    actual = capture_first_window(path, value_offset=1000)
    assert np.abs(actual - capture_first_window(ground)).max() < 0.001
    deepscan.predict_to_file(path, tmp_path / "a.csv", model=BlobDetector(), value_offset=1000)
    (record,) = json.loads((tmp_path / "a.csv.deepscan.json").read_text())["rasters"].values()
    assert parse_recorded_overrides(record)[0].value_offset == 1000
    del record["black"]
    assert parse_recorded_overrides(record)[0].value_offset == 0


def test_white_point_must_be_above_black_point(tmp_path):
    path = write_encoded_raster(tmp_path / "a.tif", generate_ground(), 1e-4, -0.1)
    with pytest.raises(SettingsError, match="value_offset"):
        deepscan.inspect(path, value_offset=1000, value_scale=500)
    assert "stored pixel value" in deepscan.inspect(path, value_scale=0.3)["problem"][0]
    assert deepscan.inspect(path, value_offset=-30, value_scale=-5)["white"][0] == -5


@pytest.mark.parametrize(("gain", "offset"), [(1, -30), (1, -15), (1, 273.15), (100, 27315)])
@pytest.mark.parametrize("band_count", [1, 3])
def test_temperatures_are_stretched_alike_in_any_unit(tmp_path, gain, offset, band_count):
    celsius = 15 + generate_noise((1, SIDE, SIDE), 5)
    celsius[:, 20:30, 20:30] = 25
    celsius[:, :, 180:] = 400
    expected = capture_first_window(np.float32(celsius))
    image = np.float32(celsius * gain + offset).repeat(band_count, axis=0)
    actual = capture_first_window(write_raster(tmp_path / "a.tif", image))
    assert np.abs(actual - expected).max() < 0.02
    assert actual[0, 25, 25] - np.median(actual) > 0.4


def test_nodata_stays_black_with_negative_black_point(tmp_path):
    image = np.float32(generate_noise((1, SIDE, SIDE), 5) - 15)
    image[:, 50:100, 50:100] = np.nan
    window = capture_first_window(write_raster(tmp_path / "a.tif", image))
    assert not window[:, 50:100, 50:100].any() and window[:, 100:].min() > 0


@pytest.mark.parametrize("gain", [1, 2, 16, 1 / 16])
def test_joined_tiles_of_different_gain_are_each_exposed(tmp_path, gain):
    ground = generate_ground()
    write_raster(tmp_path / "a.tif", np.uint16(ground[..., :96]))
    write_raster(tmp_path / "b.tif", np.uint16(ground[..., 96:] * gain), shift_transform(96, 0))
    table = deepscan.inspect(tmp_path)
    assert table["joined"].all()
    assert table["white"][1] / table["white"][0] == pytest.approx(gain, rel=0.1 * (gain != 1))
    expected = capture_first_window(np.uint16(ground))
    assert np.abs(capture_first_window(tmp_path) - expected).mean() < 0.03


def test_gradient_at_seam_is_not_a_gain_step(tmp_path):
    image = np.uint16(generate_ground() * np.geomspace(1, 16, SIDE))
    write_raster(tmp_path / "a.tif", image[..., :96])
    write_raster(tmp_path / "b.tif", image[..., 96:], shift_transform(96, 0))
    assert deepscan.inspect(tmp_path)["white"].nunique() == 1


def test_joined_tiles_with_different_tags_are_seamless(tmp_path):
    ground = generate_ground()
    write_encoded_raster(tmp_path / "a.tif", ground[..., :96], 1e-4, -0.1)
    transform = shift_transform(96, 0)
    write_encoded_raster(tmp_path / "b.tif", ground[..., 96:], 1e-4, 0, transform=transform)
    expected = capture_first_window(np.uint16(ground))
    assert np.abs(capture_first_window(tmp_path) - expected).max() < 0.01


@pytest.mark.parametrize("noise", [0, 0.3])
def test_warm_object_is_detected_on_uniform_ground_with_cold_patch(noise):
    image = np.random.default_rng(0).normal(-5, noise, (1, SIDE, SIDE))
    image[:, 20:36, 20:36], image[:, 100:130, 100:130] = 10, -20
    assert len(deepscan.predict_tile(np.float32(image), model=BlobDetector())) == 1


def test_classifier_plot_and_training_use_black_point(tmp_path):
    image = np.uint16(generate_ground() / 3)
    image[0, 50:80, 50:80] = 3000
    results = []
    for offset in (0, 5000):
        path = write_raster(tmp_path / str(offset) / "a.tif", image + offset)
        classifier = BandClassifier(1, ["dead", "alive"])
        detections = deepscan.predict_tile(
            path, model=BlobDetector(level=0.99), crop_model=classifier, value_offset=offset
        )
        labels = pd.DataFrame(detections[["image_path", "xmin", "ymin", "xmax", "ymax"]])
        dataset = build_dataset(labels.assign(label="Red"), value_offset=offset)
        results.append(
            (
                detections["cropmodel_score"].to_numpy(),
                np.asarray(deepscan.plot(detections).axes[0].images[0].get_array()),
                load_samples(dataset, 1)[0].image.numpy(),
            )
        )
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.001)
