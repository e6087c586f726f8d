"""The sampler, the training datasets and the batch loader."""

import pickle
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from affine import Affine

import deepscan
from deepscan import read_annotations
from deepscan.settings.training import TrainSettings
from deepscan.training.data import build_labeled_rasters
from deepscan.training.datasets import BatchLoader, DetectionDataset
from deepscan.training.sampler import InfiniteSampler
from tests import scenes
from tests.training.helpers import write_plots


def list_keys(sampler, count):
    return list(islice(sampler, count))


def build_dataset(labels, size=64, gsd=0.1, as_points=False, **options):
    settings = TrainSettings.parse({"colour_jitter": 0, **options})
    rasters = build_labeled_rasters(read_annotations(labels), {"Red": 0}, settings)
    return DetectionDataset(rasters, settings, size, gsd, as_points)


def load_samples(dataset, count=30):
    return [dataset[key] for key in list_keys(InfiniteSampler(len(dataset)), count)]


def test_each_epoch_is_a_seeded_permutation():
    items = [key.item_index for key in list_keys(InfiniteSampler(20, seed=1), 60)]
    epochs = [items[start : start + 20] for start in (0, 20, 40)]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert items == [key.item_index for key in list_keys(InfiniteSampler(20, seed=1), 60)]
    assert items != [key.item_index for key in list_keys(InfiniteSampler(20, seed=2), 60)]


@pytest.mark.parametrize(("size", "world_size"), [(1, 1), (7, 2), (3, 8), (12, 3)])
@pytest.mark.parametrize("consumed_count", [0, 1, 5, 12])
def test_ranks_interleave_one_sequence_from_any_start(size, world_size, consumed_count):
    all_keys = list_keys(InfiniteSampler(size), (consumed_count + 10) * world_size)
    for rank in range(world_size):
        resumed = InfiniteSampler(
            size, rank=rank, world_size=world_size, start=consumed_count * world_size
        )
        assert list_keys(resumed, 10) == all_keys[rank::world_size][consumed_count:]
    assert len({key.create_rng().random() for key in all_keys}) == len(all_keys)


@pytest.mark.parametrize("pixel_size_m", [(0.1, 0.1), (0.025, 0.025), (0.1, 0.2)])
def test_boxes_track_objects_through_resampling_and_flips(tmp_path, pixel_size_m):
    scale_x, scale_y = (0.1 / size for size in pixel_size_m)
    squares = np.array([(40, 60, 70, 80), (120, 150, 140, 190)]) * [
        scale_x,
        scale_y,
        scale_x,
        scale_y,
    ]
    image = scenes.draw_boxes(squares.astype(int), int(240 * scale_x), int(240 * scale_y))
    transform = Affine(pixel_size_m[0], 0, 400_000, 0, -pixel_size_m[1], 3_280_000)
    path = scenes.write_raster(tmp_path / "a.tif", image, transform)
    labels = pd.DataFrame(squares, columns=scenes.BOX_COLUMNS).assign(image_path=path, label="Red")
    unclipped_count = 0
    for pixels, boxes, *_ in load_samples(build_dataset(labels, background=0)):
        assert pixels.shape == (3, 64, 64)
        for x0, y0, x1, y1 in boxes.round().int().tolist():
            assert pixels[0, y0:y1, x0:x1].mean() > 0.8
            if len(boxes) == 1 and min(x0, y0) > 0 and max(x1, y1) < 64:
                unclipped_count += 1
                area = (x1 - x0) * (y1 - y0)
                assert (pixels[0] > 0.5).sum() == pytest.approx(area, rel=0.2)
                assert 600 * 0.55**2 < area < 800 * 1.45**2
    assert unclipped_count > 3


def test_boxes_bound_ellipses_after_rotation(tmp_path):
    grid_y, grid_x = np.indices((200, 200)) + 0.5
    inside = np.hypot((grid_x - 100) / 20, (grid_y - 90) / 10) < 1
    path = scenes.write_raster(tmp_path / "a.tif", np.stack([20 + 230 * inside] * 3).astype("u1"))
    labels = pd.DataFrame([(80, 80, 120, 100)], columns=scenes.BOX_COLUMNS)
    dataset = build_dataset(
        labels.assign(image_path=path, label="Red"), 128, background=0, rotate=1
    )
    aspect_ratios = []
    for pixels, boxes, *_ in load_samples(dataset, 60):
        if len(boxes) and boxes.min() > 25 and boxes.max() < 103:
            y, x = (pixels[0] > 0.5).numpy().nonzero()
            pixel_bounds = [x.min(), y.min(), x.max() + 1, y.max() + 1]
            assert boxes[0].tolist() == pytest.approx(pixel_bounds, abs=1.5)
            aspect_ratios.append(float((x.max() - x.min()) / (y.max() - y.min())))
    assert min(abs(np.log(aspect_ratios))) < 0.3  # Some lie on a diagonal.


def test_ignore_mask_tracks_image_and_windows_cover_labeled_region(tmp_path):
    image = scenes.draw_boxes([(0, 0, 1500, 300)], 1500, 300)
    image[:, 100:150, 700:760] = 20
    path = scenes.write_raster(tmp_path / "a.tif", image)
    outside = shapely.box(0, 0, 1500, 300) - shapely.box(700, 100, 760, 150)
    geometries = shapely.to_wkt([shapely.box(710, 110, 730, 130), outside])
    labels = pd.DataFrame({"image_path": path, "label": ["Red", "skip"], "geometry": geometries})
    for sample in load_samples(
        build_dataset(labels, ignore_label="skip", background=0.9, closeups=0.3)
    ):
        assert (sample.ignore_mask == (sample.image[0] > 0.5)).float().mean() > 0.97
        assert not sample.ignore_mask.all()


@pytest.mark.parametrize(("weights", "expected_fraction"), [(None, 0.5), ({"few": 3}, 0.75)])
def test_source_fraction_is_independent_of_object_count(tmp_path, weights, expected_fraction):
    rows = []
    for site, count, value in (("few", 1, 200), ("many", 30, 50)):
        path = scenes.write_raster(tmp_path / f"{site}.tif", np.full((3, 99, 99), value, np.uint8))
        rows += [(path, x, 10, x + 20, 30, site) for x in range(count)]
    labels = pd.DataFrame(rows, columns=["image_path", *scenes.BOX_COLUMNS, "site"])
    samples = load_samples(build_dataset(labels, source_column="site", source_weights=weights), 200)
    assert np.mean([sample.image.max() > 0.5 for sample in samples]) == pytest.approx(
        expected_fraction, abs=0.09
    )


def test_closeups_enlarge_boxes_and_degradation_preserves_them(tmp_path):
    labels = write_plots(tmp_path)
    plain, closeups, degraded = (
        load_samples(build_dataset(labels, zoom=(1, 1), flips=False, background=0, **options))
        for options in ({}, {"closeups": 1}, {"degrade": 1})
    )
    widths = [
        torch.cat([sample.boxes[:, 2] - sample.boxes[:, 0] for sample in samples])
        for samples in (plain, closeups)
    ]
    assert widths[1].median() > 1.5 * widths[0].median()
    for before, after in zip(plain, degraded, strict=True):
        assert torch.equal(before.boxes, after.boxes)
        assert 0 <= after.image.min() <= after.image.max() < before.image.max() + 0.15
        assert not torch.equal(before.image, after.image)


def test_training_pixels_equal_prediction_pixels(tmp_path):
    transform = Affine(0.05, 0, 400_000, 0, -0.05, 3_280_000)
    path = scenes.write_raster(
        tmp_path / "a.tif", scenes.draw_boxes([(31, 31, 77, 77)], 128, 128), transform
    )
    labels = pd.DataFrame([[path, 31, 31, 77, 77]], columns=["image_path", *scenes.BOX_COLUMNS])
    model_inputs = []

    def record_input(images):
        model_inputs.append(images[0].clone())
        return [{"boxes": torch.empty(0, 4), "scores": torch.empty(0), "labels": torch.empty(0)}]

    model = type("InputRecorder", (torch.nn.Module,), {"forward": staticmethod(record_input)})()
    deepscan.predict_tile(path, model=model, gsd=0.1, patch_size=128)
    dataset = build_dataset(labels, zoom=(1, 1), flips=False)
    torch.testing.assert_close(load_samples(dataset, 1)[0].image, model_inputs[-1])


def test_small_raster_is_padded_not_stretched(tmp_path):
    path = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([(5, 5, 25, 15)], 40, 30))
    labels = pd.DataFrame([[path, 5, 5, 25, 15]], columns=["image_path", *scenes.BOX_COLUMNS])
    pixels, boxes, *_ = load_samples(build_dataset(labels, zoom=(1, 1), flips=False), 1)[0]
    assert boxes.tolist() == [[5, 5, 25, 15]]
    assert pixels[:, :30, :40].all()
    assert not pixels[:, 30:].any()


def test_preloading_and_pickling_preserve_samples(tmp_path):
    labels = write_plots(tmp_path)
    options = {"colour_jitter": 1.5, "undergrowth": 0.5}
    expected = load_samples(build_dataset(labels, preload_images=False, **options))
    preloaded = pickle.loads(pickle.dumps(build_dataset(labels, **options)))
    for path in tmp_path.glob("*.tif"):
        path.unlink()
    for actual_sample, expected_sample in zip(load_samples(preloaded), expected, strict=True):
        assert torch.equal(actual_sample.image, expected_sample.image)
        assert torch.equal(actual_sample.boxes, expected_sample.boxes)
        assert 0 <= actual_sample.image.min() <= actual_sample.image.max() <= 1


def test_loader_threads_preserve_batch_order(tmp_path):
    dataset = build_dataset(write_plots(tmp_path))
    sampler = InfiniteSampler(len(dataset))
    sequential, prefetched = (
        torch.cat([batch.images for batch in islice(BatchLoader(dataset, sampler, 2, workers), 8)])
        for workers in (0, 3)
    )
    assert torch.equal(prefetched, sequential)


def test_uint16_and_uint8_rasters_give_equal_samples(tmp_path):
    image, sample_images = scenes.draw_boxes([(20, 20, 50, 50)], 64, 64), []
    for name, pixels in (("8.tif", image), ("16.tif", image.astype(np.uint16) * 257)):
        row = [scenes.write_raster(tmp_path / name, pixels), 20, 20, 50, 50]
        labels = pd.DataFrame([row], columns=["image_path", *scenes.BOX_COLUMNS])
        sample_images.append(load_samples(build_dataset(labels, zoom=(1, 1)), 1)[0].image)
    torch.testing.assert_close(*sample_images)


def test_undergrowth_changes_only_background(tmp_path):
    labels = write_plots(tmp_path)
    plain, augmented = (
        load_samples(build_dataset(labels, flips=False, undergrowth=probability))
        for probability in (0, 1)
    )
    assert (
        sum(not torch.equal(a.image, b.image) for a, b in zip(plain, augmented, strict=True)) > 20
    )
    for before, after in zip(plain, augmented, strict=True):
        for x0, y0, x1, y1 in before.boxes.int().tolist():
            inside = np.s_[:, y0 + 7 : max(y1 - 7, 0), x0 + 7 : max(x1 - 7, 0)]
            assert torch.equal(before.image[inside], after.image[inside])


def test_image_without_objects_supplies_background(tmp_path):
    scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([(20, 20, 40, 40)], 64, 64))
    scenes.write_raster(tmp_path / "b.tif", np.full((3, 200, 200), 100, np.uint8))
    (tmp_path / "l.csv").write_text(
        "image_path,xmin,ymin,xmax,ymax\na.tif,20,20,40,40\nb.tif,,,,\n"
    )
    gray_samples = [
        sample
        for sample in load_samples(build_dataset(tmp_path / "l.csv"))
        if sample.image.min() > 0.3
    ]
    assert 8 < len(gray_samples) <= 15
    assert not any(len(sample.boxes) for sample in gray_samples)
