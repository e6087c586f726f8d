"""A survey with known ground truth, and simulated edits of its check file."""

import geopandas as gpd
import numpy as np
import shapely

from tests import scenes
from tests.annotations.fixtures import create_map_features


def build_survey(directory, seed=0):
    """Return the detections and the truth of a 60 m square, with 20% missed and 5% false."""
    rng, boxes = np.random.default_rng(seed), scenes.generate_boxes(seed, 700, 600, 600, (8, 14))
    raster = scenes.write_raster(directory / "a.tif", scenes.draw_boxes(boxes, 600, 600))
    objects = create_map_features(boxes, label=rng.choice(["Oak", "Ash"], len(boxes), p=[0.7, 0.3]))
    outcome = rng.random(len(boxes))
    detections = objects[outcome > 0.2].assign(image_path=raster, score=0.5)
    return detections.reset_index(drop=True), objects[outcome < 0.95].reset_index(drop=True)


def select_centered_in(frame, plots):
    centers = shapely.centroid(frame.to_crs(plots.crs).geometry.to_numpy())
    offset_centers = shapely.points(shapely.get_coordinates(centers) + np.array([1e-5, -1e-5]))
    return frame[shapely.intersects(plots.union_all(), offset_centers)]


def edit_layer(path, layer, edit):
    edit(gpd.read_file(path, layer=layer)).to_file(path, layer=layer)


def replace_objects(path, truth):
    """Replace the objects with the true ones."""
    plots = gpd.read_file(path, layer="plots")
    edit_layer(path, "objects", lambda _: select_centered_in(truth, plots))
