"""Output names, GeoJSON conformance and the encoding of CSV files."""

import codecs
import json
from pathlib import Path

import pytest
import shapely
from affine import Affine

import deepscan
from tests.detectors import BlobDetector
from tests.scenes import draw_boxes, shift_transform, write_raster

IMAGE = draw_boxes([(10, 20, 30, 40)], 100, 100)


def predict_to_file(raster, output, **settings):
    deepscan.predict_to_file(raster, output, model=BlobDetector(), progress=False, **settings)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{stem}.gpkg" for stem in ("(1) crowns", "gpkg_a", "SQLite_a", "ogr_empty_table")),
        *(f"keep!/-a;b!c{suffix}" for suffix in (".gpkg", ".shp", ".fgb", ".geojson", ".csv")),
    ],
)
def test_any_file_name_is_written_and_read_back(tmp_path, name):
    predict_to_file(write_raster(tmp_path / "a.tif", IMAGE), tmp_path / name)
    assert deepscan.summarize(tmp_path / name)["count"].tolist() == [1]


def test_to_file_with_options_uses_same_conventions(tmp_path):
    raster = write_raster(tmp_path / "a.tif", IMAGE)
    result = deepscan.predict_tile(raster, model=BlobDetector(), progress=False)
    result.to_file(path := tmp_path / "(1) crowns.gpkg", SPATIAL_INDEX="NO")
    assert deepscan.summarize(path)["count"].tolist() == [1]
    result.to_file(path := tmp_path / "crowns.json", COORDINATE_PRECISION=8)
    assert "crs" not in json.loads(path.read_text())
    assert shapely.from_geojson(path.read_text()).geoms[0].exterior.is_ccw


@pytest.mark.parametrize("longitude", [9, 180 - 2e-5], ids=["ordinary", "antimeridian"])
def test_geojson_follows_rfc_7946(tmp_path, longitude):
    transform = Affine(1e-6, 0, longitude, 0, -1e-6, -16)
    raster = write_raster(tmp_path / "a.tif", IMAGE, transform, "EPSG:4326")
    predict_to_file(raster, output := tmp_path / "crowns.geojson")
    assert "crs" not in json.loads(output.read_text())
    polygons = shapely.get_parts(shapely.get_parts(shapely.from_geojson(output.read_text())))
    assert shapely.is_ccw(shapely.get_exterior_ring(polygons)).all()
    assert abs(shapely.get_coordinates(polygons)).max() <= 180
    table = deepscan.summarize(output)
    assert table[["count", "total_area_m2", "mean_diameter_m"]].to_numpy().tolist() == [
        pytest.approx([1, 4.74, 2.18], abs=0.05)
    ]
    assert deepscan.evaluate(output, output, image=raster).recall == 1


@pytest.mark.parametrize("names", [("a", "b"), ("forêt", "b"), ("a", "forêt")])
def test_csv_has_byte_order_mark_unless_ascii(tmp_path, monkeypatch, names):
    monkeypatch.setattr("deepscan.prediction.frames._ROWS_PER_FRAME", 1)
    monkeypatch.chdir(tmp_path)
    rasters = [
        write_raster(Path(f"{name}.tif"), IMAGE, shift_transform(5000 * index, 0))
        for index, name in enumerate(names)
    ]
    predict_to_file(rasters, output := tmp_path / "crowns.csv")
    content = output.read_bytes()
    expected_prefix = codecs.BOM_UTF8 if "forêt" in names else b""
    assert content.startswith(expected_prefix + b"xmin,") and codecs.BOM_UTF8 not in content[1:]
    assert deepscan.summarize(output, by="image_path")["count"].tolist() == [1, 1]
