"""A multipart label is one object, unless its parts lie far apart."""

import geopandas as gpd
import pytest
import shapely

import deepscan
from tests import scenes
from tests.annotations.fixtures import create_map_features


@pytest.mark.parametrize(
    ("boxes", "object_count"),
    [
        pytest.param([(0, 0, 10, 10), (50, 0, 60, 10), (0, 70, 8, 78)], 3, id="far apart"),
        pytest.param([(0, 0, 10, 10), (8, 0, 18, 10), (70, 70, 80, 80)], 3, id="overlapping"),
        pytest.param([(0, 0, 10, 20), (13, 0, 22, 20)], 1, id="occluded"),
        pytest.param([(0, 0, 20, 20), (90, 90, 91, 91)], 1, id="fragment"),
    ],
)
def test_distant_parts_are_separate_objects(tmp_path, boxes, object_count):
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([], 100, 100))
    geometry = shapely.MultiPolygon(list(create_map_features(boxes).geometry))
    labels = gpd.GeoDataFrame({"label": ["Oak"]}, geometry=[geometry], crs=scenes.CRS)
    assert deepscan.read_annotations(labels, raster)["label"].tolist() == ["Oak"] * object_count
