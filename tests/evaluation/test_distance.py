"""The default matching distance of points."""

import numpy as np
import pandas as pd
import pytest

import deepscan
from tests import scenes
from tests.annotations.fixtures import create_map_features
from tests.evaluation.helpers import create_box_table


def create_point_table(points, image):
    return pd.DataFrame(points, columns=["x", "y"]).assign(image_path=image)


def write_empty_raster(path, size, *, is_georeferenced=True):
    options = {} if is_georeferenced else {"transform": None, "crs": None}
    return scenes.write_raster(path, np.zeros((1, size, size), np.uint8), **options)


@pytest.mark.parametrize("is_georeferenced", [True, False])
@pytest.mark.parametrize("layout", ["random", "grid", "pairs", "colony"])
def test_random_points_score_far_below_displaced_labels(tmp_path, layout, is_georeferenced):
    raster = write_empty_raster(tmp_path / "a.tif", 800, is_georeferenced=is_georeferenced)
    rng, extent = np.random.default_rng(0), 150 if layout == "colony" else 800
    points = rng.uniform(5, extent - 5, (400, 2))
    if layout == "grid":
        points = np.mgrid[20:800:40, 20:800:40].reshape(2, -1).T
    elif layout == "pairs":
        points[200:] = points[:200] + 2
    truth = create_point_table(points, raster)
    chance = deepscan.evaluate(create_point_table(rng.uniform(0, extent, (400, 2)), raster), truth)
    displaced = points + rng.normal(0, extent / 300, points.shape)
    evaluation = deepscan.evaluate(create_point_table(displaced, raster), truth)
    assert chance.f1 < 0.35 and evaluation.f1 > 0.97
    assert chance.rule == evaluation.rule


def test_distance_follows_density_of_images_with_few_labels(tmp_path):
    rasters = [
        scenes.write_raster(
            tmp_path / f"{index}.tif",
            np.zeros((1, 50, 50), np.uint8),
            scenes.shift_transform(100 * index, 0),
        )
        for index in range(40)
    ]
    rng = np.random.default_rng(0)
    predictions, truth = (
        create_point_table(rng.uniform(0, 50, (80, 2)), rasters * 2) for _ in range(2)
    )
    assert deepscan.evaluate(predictions, truth).f1 < 0.4
    assert deepscan.evaluate(predictions, truth, distance=6).f1 == 1


def test_distance_follows_density_inside_plots(tmp_path):
    raster = write_empty_raster(tmp_path / "a.tif", 1000)
    corners = np.mgrid[:1000:200, :1000:200].reshape(2, -1).T
    plots = create_map_features([(x, y, x + 40, y + 40) for x, y in corners])
    truth = create_point_table(corners + 20, raster)
    assert deepscan.evaluate(truth, truth, aoi=plots).rule == "points within 1.4 metres"
    assert deepscan.evaluate(truth, truth).rule == "points within 6 metres"


def test_distance_is_at_most_radius_of_labeled_boxes(tmp_path):
    raster = write_empty_raster(tmp_path / "a.tif", 1000)
    corners = np.mgrid[:1000:200, :1000:200].reshape(2, -1).T
    boxes = create_box_table(np.hstack([corners, corners + 8]), raster)
    evaluation = deepscan.evaluate(create_point_table(corners + 9, raster), boxes, compare="points")
    assert (evaluation.rule, evaluation.tp) == ("points within 0.4 metres", 0)
