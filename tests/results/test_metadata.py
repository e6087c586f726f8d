"""Result metadata keeps densities correct when results are saved, joined or filtered."""

import geopandas as gpd
import pandas as pd
import pytest
from affine import Affine

import deepscan
from deepscan.errors import InputError, OutputError
from tests import scenes
from tests.annotations.fixtures import create_map_features, write_tile
from tests.detectors import BlobDetector

SQUARES = [(10, 10, 30, 30), (40, 40, 80, 60)]
RASTER_HA = 0.01


def predict(rasters, **settings):
    return deepscan.predict_tile(rasters, model=BlobDetector(), **settings)


def summarize_count_and_area(result, **settings):
    table = deepscan.summarize(result, **settings)
    return pytest.approx([table["count"].sum(), table["imaged_ha"].sum()], rel=1e-3)


@pytest.fixture
def rasters(tmp_path):
    """A raster with two objects, and an empty raster."""
    occupied = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes(SQUARES, 100, 100))
    return [occupied, write_tile(tmp_path / "empty.tif", 500)]


@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson", ".parquet"])
def test_saving_preserves_empty_images_and_aoi(tmp_path, rasters, suffix):
    detections = predict(rasters, aoi=create_map_features([(35, 0, 550, 100)])).to_crs(4326)
    output = tmp_path / f"found{suffix}"
    (detections.to_parquet if suffix == ".parquet" else detections.to_file)(output)
    assert summarize_count_and_area(detections) == [1, 1.15 * RASTER_HA]
    assert summarize_count_and_area(output) == [1, 1.15 * RASTER_HA]
    with pytest.raises(OutputError, match="saved from Python"):
        deepscan.predict_to_file(rasters, output, model=BlobDetector())


def test_concat_merge_and_append_preserve_empty_images(tmp_path, rasters):
    results, output = [predict(raster) for raster in rasters], tmp_path / "found.gpkg"
    joined = pd.concat(results)
    merged = joined.merge(pd.DataFrame({"label": joined["label"].unique(), "genus": "Quercus"}))
    results[0].to_file(output)
    results[1].to_file(output, mode="a")
    for result in (joined, merged, output):
        assert summarize_count_and_area(result) == [2, 2 * RASTER_HA]


def test_adding_layer_does_not_change_sidecar(tmp_path, rasters):
    output, sidecar = tmp_path / "found.gpkg", tmp_path / "found.gpkg.deepscan.json"
    deepscan.predict_to_file(rasters, output, model=BlobDetector())
    before = sidecar.read_text()
    predict(rasters[0])[["geometry"]].to_file(output, layer="outlines")
    assert sidecar.read_text() == before


def test_explicit_rasters_define_area_without_metadata(rasters, caplog):
    rows = gpd.GeoDataFrame.from_features(predict(rasters), crs=scenes.CRS)
    assert summarize_count_and_area(rows) == [2, RASTER_HA]
    assert "does not record what was predicted" in caplog.text
    assert summarize_count_and_area(rows, image=rasters) == [2, 2 * RASTER_HA]


def test_rows_outside_stale_aoi_are_excluded(tmp_path, rasters, caplog):
    output, full_result = tmp_path / "found.gpkg", predict(rasters)
    deepscan.predict_to_file(
        rasters, output, model=BlobDetector(), aoi=create_map_features([(35, 0, 100, 100)])
    )
    gpd.GeoDataFrame(full_result).to_file(output)
    assert summarize_count_and_area(output) == [1, 0.65 * RASTER_HA]
    assert "outside the recorded area" in caplog.text
    full_result.to_file(output)
    assert summarize_count_and_area(output) == [2, 2 * RASTER_HA]


def test_overlapping_flights_are_counted_separately(tmp_path, rasters, caplog):
    flights = [
        scenes.write_raster(tmp_path / f"{year}.tif", scenes.draw_boxes(SQUARES[:count], 100, 100))
        for year, count in (("2018", 2), ("2019", 1))
    ]
    detections, plot = predict(flights), create_map_features([(0, 0, 100, 100)])
    detections["year"] = detections["image_path"].str[-8:-4]
    for by in (["year"], ["image_path", "year", "label"]):
        table = deepscan.summarize(detections, plot, by=by)
        assert table[["year", "count"]].to_numpy().tolist() == [["2018", 2], ["2019", 1]]
    second_flight = detections[detections["year"] == "2019"]
    assert summarize_count_and_area(second_flight, plots=plot, by="year") == [1, RASTER_HA]
    caplog.clear()
    second_flight.attrs["images"] = second_flight["image_path"].tolist()
    assert summarize_count_and_area(second_flight) == [1, RASTER_HA] and not caplog.text
    detections.attrs["images"].append(str(rasters[1]))
    with pytest.raises(InputError, match="no row gives the year"):
        deepscan.summarize(detections, by="year")


def test_grid_is_rejected_if_projection_distorts_cells(tmp_path, rasters):
    distant_raster = write_tile(
        tmp_path / "far.tif", transform=Affine.translation(3e6, 0) @ scenes.TRANSFORM
    )
    with pytest.raises(InputError, match="too far apart"):
        deepscan.summarize(predict([rasters[0], distant_raster]), cell_size=5)


def test_rasters_resolve_from_another_working_directory(tmp_path, rasters, monkeypatch):
    monkeypatch.chdir(tmp_path)
    deepscan.predict_to_file(["a.tif", "empty.tif"], "out/found.gpkg", model=BlobDetector())
    monkeypatch.chdir("out")
    assert summarize_count_and_area("found.gpkg") == [2, 2 * RASTER_HA]
