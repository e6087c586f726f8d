"""Assignment of features in map coordinates to rasters."""

import geopandas as gpd
import numpy as np
import pytest
import shapely
from affine import Affine

import deepscan
from deepscan.errors import InputError
from tests import scenes
from tests.annotations.fixtures import create_map_features, write_tile


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32617+5703", "EPSG:2236"])
def test_shapefile_is_reprojected_and_clipped(tmp_path, crs):
    raster = write_tile(tmp_path / "a.tif")
    features = create_map_features([(10, 20, 30, 40), (80, 50, 120, 70), (200, 0, 220, 20)])
    features.geometry.force_3d(12).to_crs(crs).to_file(tmp_path / "crowns.shp")
    frame = deepscan.read_annotations(tmp_path / "crowns.shp", raster)
    scenes.assert_boxes(frame, [(10, 20, 30, 40), (80, 50, 100, 70)], tolerance=0.01)
    assert frame["label"].tolist() == ["Tree"] * 2 and not frame.has_z.any()


def test_features_are_assigned_to_intersecting_rasters(tmp_path):
    a, b, _ = (write_tile(tmp_path / "rgb" / f"{x}.tif", x) for x in (0, 100, 500))
    features = create_map_features(
        [(10, 10, 20, 20), (90, 0, 110, 10), (80, 30, 100, 40)], Label=[1, 2, 3]
    )
    features.to_file(tmp_path / "crowns.gpkg")
    frame = deepscan.read_annotations(tmp_path / "crowns.gpkg", tmp_path / "rgb")
    assert frame[["image_path", "label", "xmin", "xmax"]].to_numpy().tolist() == [
        [a, "1", 10, 20],
        [a, "2", 90, 100],
        [a, "3", 80, 100],
        [b, "2", 0, 10],
    ]
    assert frame.attrs["empty_images"] == []


def test_file_stem_selects_among_overlapping_rasters(tmp_path):
    old, new = write_tile(tmp_path / "2019.tif"), write_tile(tmp_path / "2020.tif")
    create_map_features([shapely.MultiPoint([(5, 6), (7, 8)])]).to_file(tmp_path / "2019.geojson")
    create_map_features([]).to_file(tmp_path / "2020.geojson")
    frame = deepscan.read_annotations(tmp_path)
    assert frame[["image_path", "x", "y"]].to_numpy().tolist() == [[old, 5, 6], [old, 7, 8]]
    assert frame.attrs["empty_images"] == [new]


@pytest.mark.parametrize("seed", range(3))
def test_geometries_round_trip_through_any_transform(tmp_path, seed):
    rng = np.random.default_rng(seed)
    transform = scenes.TRANSFORM @ Affine.rotation(rng.uniform(0, 360)) @ Affine.scale(1, -2)
    raster = write_tile(tmp_path / "a.tif", transform=transform)
    centers = shapely.points(rng.uniform(10, 90, (20, 2)))
    rings = shapely.buffer(centers, 8) - shapely.buffer(centers, 3)
    frame = deepscan.read_annotations(create_map_features(rings, transform).to_crs(4326), raster)
    assert shapely.hausdorff_distance(frame.geometry.to_numpy(), rings).max() < 1e-3


def test_invalid_polygon_is_repaired_and_line_is_dropped(tmp_path, caplog):
    bowtie = shapely.Polygon([(0, 0), (10, 10), (10, 0), (0, 10)])
    features = create_map_features([bowtie, shapely.LineString([(0, 0), (5, 5)])])
    frame = deepscan.read_annotations(features, write_tile(tmp_path / "a.tif"))
    assert frame.is_valid.all() and frame.area.tolist() == pytest.approx([50])
    assert "left out 1 lines" in caplog.text


def test_missing_crs_is_inferred_from_raster(tmp_path, caplog):
    create_map_features([(10, 20, 30, 40)]).to_file(tmp_path / "crowns.shp")
    (tmp_path / "crowns.prj").unlink()
    frame = deepscan.read_annotations(tmp_path / "crowns.shp", write_tile(tmp_path / "a.tif"))
    scenes.assert_boxes(frame, [(10, 20, 30, 40)], tolerance=0)
    assert "has no CRS" in caplog.text
    plain_image = write_tile(tmp_path / "plain.png", driver="PNG", crs=None, transform=None)
    for box in ((10, 20, 30, 40), (10, -40, 30, -20)):
        frame = deepscan.read_annotations(
            gpd.GeoDataFrame(geometry=[shapely.box(*box)]), plain_image
        )
        scenes.assert_boxes(frame, [(10, 20, 30, 40)], tolerance=0)


def test_csv_longitude_and_latitude_are_projected(tmp_path):
    stem = create_map_features([shapely.Point(40, 50)]).to_crs(4326).geometry[0]
    (tmp_path / "stems.csv").write_text(f"Lat,Lon\n{stem.y},{stem.x}\n")
    frame = deepscan.read_annotations(tmp_path / "stems.csv", write_tile(tmp_path / "a.tif"))
    assert frame[["x", "y"]].to_numpy().tolist() == [pytest.approx([40, 50])]


def test_geometry_overrides_stale_pixel_columns(tmp_path):
    raster = write_tile(tmp_path / "a.tif")
    stale_columns = {name: [1, None] for name in scenes.BOX_COLUMNS}
    boxes = [(10, 20, 30, 40), (50, 50, 60, 60)]
    frame = deepscan.read_annotations(
        create_map_features(boxes, image_path=[raster, None], **stale_columns)
    )
    scenes.assert_boxes(frame, boxes, tolerance=0)
    assert frame["image_path"].tolist() == [raster] * 2


def test_unassignable_features_are_rejected(tmp_path):
    path, features = tmp_path / "crowns.gpkg", create_map_features([(10, 20, 30, 40)])
    features.to_file(path)
    with pytest.raises(InputError, match="Pass its raster"):
        deepscan.read_annotations(path)
    with pytest.raises(InputError, match="no feature lies on"):
        deepscan.read_annotations(path, write_tile(tmp_path / "far.tif", 5000))
    with pytest.raises(InputError, match="not georeferenced"):
        deepscan.read_annotations(
            path, write_tile(tmp_path / "a.png", driver="PNG", crs=None, transform=None)
        )
    raster = write_tile(tmp_path / "a.tif")
    with pytest.raises(InputError, match="mix points"):
        deepscan.read_annotations(create_map_features([(1, 1, 5, 5), shapely.Point(3, 3)]), raster)
    create_map_features([(1, 1, 5, 5)]).to_file(path, layer="stumps")
    with pytest.raises(InputError, match="layers crowns, stumps"):
        deepscan.read_annotations(path, raster)
    assert deepscan.read_annotations(path, raster, layer="stumps")["xmax"].tolist() == [5]


def test_duplicate_rows_are_kept_with_warning(tmp_path, caplog):
    write_tile(tmp_path / "a.tif")
    (tmp_path / "a.csv").write_text("image_path,x,y\n" + "a.tif,5,6\na.tif,7,8\n" * 2)
    assert len(deepscan.read_annotations(tmp_path / "a.csv")) == 4
    assert "2 labels repeat another" in caplog.text
