"""Writing results in each vector format."""

import json
import re
import shutil
import subprocess

import geopandas as gpd
import pandas as pd
import pytest
from geopandas.testing import assert_geodataframe_equal

import deepscan
from tests.detectors import BlobDetector
from tests.scenes import CRS, draw_boxes, shift_transform, write_raster

BOX, MAP_BOUNDS = (10, 20, 30, 40), (400_001, 3_279_996, 400_003, 3_279_998)
FORMATS = ["gpkg", "parquet", "fgb", "geojson", "shp", "csv"]


def read_output(path):
    if path.suffix == ".csv":
        table = pd.read_csv(path, dtype={"geometry": object})
        crs = json.loads(path.with_suffix(".csv.deepscan.json").read_text())["crs"]
        shapes = gpd.GeoSeries.from_wkt(table.geometry.to_numpy(na_value=None))
        return gpd.GeoDataFrame(table, geometry=shapes, crs=crs)
    return gpd.read_parquet(path) if path.suffix == ".parquet" else gpd.read_file(path)


@pytest.fixture
def tile(tmp_path):
    return write_raster(tmp_path / "in.tif", draw_boxes([BOX], 100, 100))


@pytest.mark.parametrize("suffix", FORMATS)
def test_box_has_expected_map_coordinates(tmp_path, tile, suffix):
    output = tmp_path / "new directory" / f"crowns.{suffix}"
    assert (
        deepscan.predict_to_file(
            tile, output, model=BlobDetector(), label_dict={"Chêne": 0}
        ).detections
        == 1
    )
    detections = read_output(output)
    assert detections.crs == ("EPSG:4326" if suffix == "geojson" else CRS)
    assert detections.to_crs(CRS).total_bounds == pytest.approx(MAP_BOUNDS, abs=1e-3)
    assert detections.iloc[0, :5].tolist() == [*BOX, "Chêne"]
    assert {path.name.split(".")[0] for path in output.parent.iterdir()} == {"crowns"}
    assert not any(path.is_dir() for path in output.parent.iterdir())


@pytest.mark.skipif(not shutil.which("ogr2ogr"), reason="needs gdal-bin")
@pytest.mark.parametrize("suffix", ["gpkg", "fgb", "geojson", "shp"])
def test_ogr2ogr_reads_same_coordinates(tmp_path, tile, suffix):
    deepscan.predict_to_file(tile, output := tmp_path / f"crowns.{suffix}", model=BlobDetector())
    command = [
        "ogr2ogr",
        "-f",
        "CSV",
        "/vsistdout/",
        output,
        "crowns",
        "-t_srs",
        CRS,
        "-lco",
        "GEOMETRY=AS_WKT",
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    polygon = gpd.GeoSeries.from_wkt([re.search(r"POLYGON \(\(.*?\)\)", process.stdout)[0]])
    assert polygon.total_bounds == pytest.approx(MAP_BOUNDS, abs=1e-3)
    assert not process.stderr


@pytest.mark.parametrize("suffix", FORMATS)
def test_empty_result_is_readable(tmp_path, tile, suffix):
    empty_result = deepscan.predict_tile(tile, model=BlobDetector(level=2.0))
    assert empty_result.empty and empty_result.crs == CRS
    assert empty_result.dtypes.equals(deepscan.predict_tile(tile, model=BlobDetector()).dtypes)
    deepscan.predict_to_file(
        tile, output := tmp_path / f"out.{suffix}", model=BlobDetector(level=2.0)
    )
    assert read_output(output).empty
    if suffix != "geojson":  # GeoJSON stores no schema apart from its features.
        assert list(read_output(output)) == list(empty_result) and read_output(output).crs == CRS


@pytest.mark.parametrize("suffix", FORMATS)
def test_pixel_coordinates_are_written_without_crs(tmp_path, suffix):
    photo = write_raster(tmp_path / "in.png", draw_boxes([BOX], 100, 100), None, None, driver="PNG")
    output = tmp_path / f"out.{suffix}"
    if suffix == "geojson":
        with pytest.raises(deepscan.DeepscanError, match="longitude and latitude"):
            deepscan.predict_to_file(photo, output, model=BlobDetector())
        return
    deepscan.predict_to_file(photo, output, model=BlobDetector())
    assert read_output(output).crs is None and read_output(output).geometry[0].bounds == BOX


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("kind", ["points", "masks"])
def test_points_masks_and_null_geometries_round_trip(tmp_path, tile, suffix, kind):
    photo = write_raster(tmp_path / "in.png", draw_boxes([BOX], 100, 100), None, None, driver="PNG")
    deepscan.predict_to_file(
        [tile, photo], output := tmp_path / f"out.{suffix}", model=BlobDetector(kind)
    )
    geometry, null_geometry = read_output(output).to_crs(CRS).geometry
    assert null_geometry is None
    assert geometry.centroid.coords[0] == pytest.approx((400_002, 3_279_997), abs=1e-3)


def test_streamed_file_equals_frame(tmp_path):
    image = draw_boxes(width=1300, height=1300)
    image[0, 2::6, 2::6] = 250
    paths = [write_raster(tmp_path / f"{x}.tif", image, shift_transform(x, 0)) for x in (0, 2000)]
    expected = deepscan.predict_tile(paths, model=BlobDetector())
    deepscan.predict_to_file(paths, tmp_path / "out.parquet", model=BlobDetector())
    assert len(expected) == 2 * 217**2
    assert_geodataframe_equal(expected, read_output(tmp_path / "out.parquet"))


def test_csv_escapes_formulas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "=1+1.tif", draw_boxes([BOX], 100, 100))
    deepscan.predict_to_file(
        "=1+1.tif", "out.csv", model=BlobDetector(), label_dict={'@SUM(1,"2")': 0}
    )
    row = pd.read_csv("out.csv").iloc[0]
    assert (row.label, row.image_path) == ('\'@SUM(1,"2")', "'=1+1.tif")


def test_existing_file_requires_overwrite(tmp_path, tile):
    output = tmp_path / "crowns.gpkg"
    gpd.GeoSeries.from_xy([0], [0], crs=4326).to_file(output, layer="field notes")
    before = sorted(tmp_path.iterdir()), output.read_bytes()
    with pytest.raises(deepscan.DeepscanError, match="--overwrite"):
        deepscan.predict_to_file(tile, output, model=BlobDetector())
    with pytest.raises(deepscan.DeepscanError, match=r"crowns\.xlsx.*\.gpkg"):
        deepscan.predict_to_file(tile, tmp_path / "crowns.xlsx", model=BlobDetector())
    assert before == (sorted(tmp_path.iterdir()), output.read_bytes())
    deepscan.predict_to_file(tile, output, model=BlobDetector(), overwrite=True)
    assert list(gpd.list_layers(output).name) == ["crowns"]


def test_sidecar_records_model_and_settings(tmp_path, tile):
    deepscan.predict_to_file(tile, tmp_path / "out.gpkg", model=BlobDetector(), patch_size=200)
    sidecar = json.loads((tmp_path / "out.gpkg.deepscan.json").read_text())
    assert sidecar["model"]["name"] == "tests.detectors.BlobDetector"
    assert (
        sidecar["settings"]["patch_size"] == 200 and sidecar["settings"]["precision"] == "float32"
    )
    assert (sidecar["images"], sidecar["failures"], sidecar["format_version"]) == ([tile], {}, 1)


@pytest.mark.parametrize("suffix", [".gpkg", ".parquet", ".fgb", ".geojson", ".shp", ".csv"])
def test_to_file_matches_predict_to_file(tmp_path, ortho, suffix):
    from torchvision.models import resnet18

    settings = {
        "model": BlobDetector(),
        "crop_model": resnet18(num_classes=2),
        "precision": "float32",
    }
    deepscan.predict_to_file(ortho, expected_path := tmp_path / f"a/out{suffix}", **settings)
    deepscan.predict_tile(ortho, **settings).to_file(actual_path := tmp_path / f"b/out{suffix}")
    read_file = {".csv": pd.read_csv, ".parquet": gpd.read_parquet}.get(suffix, gpd.read_file)
    pd.testing.assert_frame_equal(read_file(actual_path), read_file(expected_path))
    assert getattr(read_file(actual_path), "crs", None) == getattr(
        read_file(expected_path), "crs", None
    )
    assert deepscan.summarize(actual_path)["count"].sum() == 5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.parquet", {"index": False}),
        ("a.parquet", {"driver": "Parquet"}),
        ("a.csv", {"driver": "CSV", "encoding": "UTF-8"}),
        ("a.shp", {"index": True}),
        ("a.json", {}),
    ],
)
def test_to_file_options_do_not_change_format(tmp_path, tile, name, options):
    detections = deepscan.predict_tile(tile, model=BlobDetector()).assign(cropmodel_label="Dead")
    detections.to_file(tmp_path / name, **options)
    saved = read_output(tmp_path / name)
    assert saved.crs == ("EPSG:4326" if name == "a.json" else CRS)
    assert saved["crop_lbl" if name == "a.shp" else "cropmodel_label"].tolist() == ["Dead"]


@pytest.mark.parametrize(("name", "options"), [("a.crowns", {}), ("a.parquet", {"layer": "a"})])
def test_to_file_rejects_unknown_suffix_and_unsupported_options(tmp_path, tile, name, options):
    with pytest.raises(deepscan.DeepscanError, match=r"\.gpkg|to_parquet"):
        deepscan.predict_tile(tile, model=BlobDetector()).to_file(tmp_path / name, **options)
    assert not (tmp_path / name).exists()
