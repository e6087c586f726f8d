"""Plots and areas of interest keep their identifiers, attribute types and ground."""

import datetime
import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely

import deepscan
from deepscan.errors import InputError
from tests.annotations.fixtures import create_map_features
from tests.detectors import BlobDetector
from tests.scenes import draw_boxes, write_raster

BOXES = [(10, 10, 30, 30), (110, 40, 130, 60), (150, 70, 170, 90)]
HALVES = [(0, 0, 100, 100), (100, 0, 200, 100)]
LARGE_INTEGER = 2**60 + 1
#: Each encloses the last two `BOXES`. The values are areas in pixels.
EAST_SHAPES = {
    "MULTIPOLYGON (((100 0, 180 0, 180 100, 100 100, 100 0)),"
    "((105 0, 200 0, 200 100, 105 100, 105 0)))": 10_000,
    "GEOMETRYCOLLECTION (POINT (5 5), POLYGON ((100 0, 180 0, 180 100, 100 100, 100 0)),"
    "MULTIPOLYGON (((105 0, 200 0, 200 100, 105 100, 105 0))))": 10_000,
    "POLYGON ((100 0, 200 0, 200 95, 105 95, 105 5, 190 5, 190 100, 100 100, 100 0))": 9_950,
    "LINESTRING (100 0, 200 0, 200 100, 100 100, 100 0)": 10_000,
    "LINESTRING (100 0, 200 0, 200 100, 100 100, 100 9)": 10_000,
    "LINESTRING (100 0, 200 0, 200 100, 100 100, 100 0, 200 0, 200 100, 100 100, 100 0)": 10_000,
    "MULTILINESTRING ((100 0, 200 0, 200 50), (200 55, 200 100, 100 100, 100 4))": 10_000,
    "MULTILINESTRING ((100 0, 200 0), (100 100, 200 100), (100 0, 100 100),"
    "(200 0, 200 100))": 10_000,
    "MULTILINESTRING ((100 0, 200 0, 200 100, 100 100, 100 0),"
    "(150 10, 160 10, 160 20, 150 20, 150 10))": 9_900,
}


def predict(raster, **settings):
    return deepscan.predict_tile(raster, model=BlobDetector(), progress=False, **settings)


@pytest.fixture(scope="module")
def raster(tmp_path_factory):
    return write_raster(tmp_path_factory.mktemp("areas") / "a.tif", draw_boxes(BOXES, 200, 100))


@pytest.fixture(scope="module")
def result(raster):
    return predict(raster)


@pytest.mark.parametrize(("wkt", "pixel_area"), EAST_SHAPES.items())
def test_enclosed_ground_is_included_once(tmp_path, raster, result, wkt, pixel_area):
    create_map_features([shapely.from_wkt(wkt)]).to_file(path := tmp_path / "plots.gpkg")
    in_aoi = predict(raster, aoi=path)
    for table in (deepscan.summarize(result, path), deepscan.summarize(in_aoi)):
        assert table["count"].tolist() == [2]
        assert table["imaged_ha"][0] == pytest.approx(pixel_area / 1e6, rel=1e-3)


@pytest.mark.parametrize("driver", ["GPX", "KML", "DXF"])
def test_closed_lines_are_plots(tmp_path, raster, result, driver):
    rings = [shapely.LineString(shapely.box(*bounds).exterior) for bounds in HALVES]
    lines, path = create_map_features(rings)[["geometry"]], tmp_path / f"plots.{driver.lower()}"
    (lines if driver == "DXF" else lines.to_crs(4326)).to_file(path, driver=driver)
    assert deepscan.summarize(result, path, plot_crs=32617)["count"].tolist() == [1, 2]
    assert len(predict(raster, aoi=path)) == 3


def test_aoi_joins_sides_and_reports_open_lines(raster, result, caplog):
    corners = np.array(shapely.box(*HALVES[1]).exterior.coords)
    sides = [shapely.LineString(corners[index : index + 2]) for index in range(4)]
    assert len(predict(raster, aoi=create_map_features(sides))) == 2 and not caplog.text
    open_line = shapely.LineString(shapely.box(*HALVES[0]).exterior.coords[:4])
    features = create_map_features([shapely.box(*HALVES[1]), open_line], name=["A", "B"])
    assert len(predict(raster, aoi=features)) == 2 and "left out 1 feature" in caplog.text
    with pytest.raises(InputError, match="name B has no area"):
        deepscan.summarize(result, features)


def test_csv_outlines_take_precedence_over_centers(tmp_path, raster, result):
    plots = create_map_features(HALVES[1:], x=[400_015], y=[3_279_995])
    plots.to_wkt().to_csv(path := tmp_path / "plots.csv", index=False)
    path.with_suffix(".prj").write_text(plots.crs.to_wkt())
    assert deepscan.summarize(result, path)["count"].tolist() == [2]
    assert len(predict(raster, aoi=path)) == 2


@pytest.mark.parametrize(
    ("key", "attributes", "expected_columns"),
    [
        ("fid", {}, ["plot", "plot_fid"]),
        ("fid", {"habitat": ["wet", "wet"]}, ["plot_fid"]),
        ("fid", {"plot_fid": [0, 0]}, ["plot_plot_fid"]),
        ("plot", {}, ["plot"]),
        ("id", {"Geometry": [2, 7]}, ["plot_Geometry", "id"]),
        ("stand_no", {"habitat": ["wet", "wet"]}, ["stand_no"]),
    ],
)
def test_primary_key_is_kept(tmp_path, result, key, attributes, expected_columns):
    plots = create_map_features(HALVES)[["geometry"]].assign(**{key: [2, 7]}, **attributes)
    plots.to_file(path := tmp_path / "plots.gpkg", FID=key)
    deepscan.summarize(result, path, output=tmp_path / "table.gpkg")
    table = gpd.read_file(tmp_path / "table.gpkg")
    assert [name for name in table if table[name].tolist() == [2, 7]] == expected_columns


@pytest.mark.parametrize(
    ("ids", "properties", "column"),
    [
        ([0, 1], {}, "id"),
        ([5, 5], {"habitat": "wet"}, "id"),
        (["N", "S"], {}, "id"),
        ([None, LARGE_INTEGER], {}, "id"),
        ([5, 9], {"id": 1}, "feature_id"),
        (["N", "S"], {"ID": "x"}, "id"),
    ],
)
@pytest.mark.filterwarnings("ignore:Several features with id")
def test_geojson_feature_ids_are_kept(tmp_path, result, ids, properties, column):
    content = create_map_features(HALVES).to_crs(4326).to_geo_dict()
    for feature, feature_id in zip(content["features"], ids, strict=True):
        feature.update(id=feature_id, properties=properties | {"code": "2010/11/12"})
    (path := tmp_path / "plots.geojson").write_text(json.dumps(content))
    table = deepscan.summarize(result, path, output=tmp_path / "table.gpkg")
    assert table[column].to_numpy(object, na_value=None).tolist() == ids
    assert table["code"].tolist() == ["2010/11/12"] * 2


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".shp", ".parquet"])
def test_attributes_with_nulls_keep_their_types(tmp_path, result, suffix):
    values = {"stand": 12, "tag": LARGE_INTEGER, "burnt": True, "day": datetime.date(2024, 5, 6)}
    columns = {name: pd.Series([None, value], dtype=object) for name, value in values.items()}
    plots, path = create_map_features(HALVES).assign(**columns), tmp_path / f"plots{suffix}"
    if suffix == ".parquet":
        plots.to_parquet(path)
    else:
        plots.to_file(path, use_arrow=True)
    for output in ("table.csv", "table.gpkg", "table.geojson", "table.parquet"):
        deepscan.summarize(result, path, output=tmp_path / output)
    cells = pd.read_csv(tmp_path / "table.csv", dtype=str, keep_default_na=False)[list(values)]
    assert cells.to_numpy().tolist() == [[""] * 4, list(map(str, values.values()))]
    for table in (
        pyogrio.read_arrow(tmp_path / "table.gpkg")[1],
        pyogrio.read_arrow(tmp_path / "table.geojson")[1],
        pq.read_table(tmp_path / "table.parquet"),
    ):
        rows = table.select(list(values)).to_pylist()
        assert repr(rows) == repr([dict.fromkeys(values), values])
