"""The footprint is decided while predicting, stored with the result, and never inferred again."""

import json
import os
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
from scipy import ndimage

import deepscan
from deepscan.errors import InputError, RasterError
from deepscan.prediction.pipeline import run_shard
from deepscan.raster.inputs import resolve_inputs
from deepscan.settings.prediction import PredictSettings
from deepscan.system.cluster import Shard
from tests.annotations.fixtures import create_map_features
from tests.detectors import BlobDetector, FaultInjector
from tests.scenes import draw_boxes, shift_transform, write_raster

Y, X = np.mgrid[:1000, :1000]
IS_IMAGED = abs(X - 500) + abs(Y - 500) < 600
BOXES = [(400, 400, 420, 420), (600, 500, 620, 520)]


def predict(source, **settings):
    return deepscan.predict_tile(source, model=BlobDetector(), **settings)


def summarize_count_and_area(result, **settings):
    table = deepscan.summarize(result, **settings)
    return pytest.approx([table["count"].sum(), table["imaged_ha"].sum()], rel=2e-3)


def write_masked_raster(path, is_imaged):
    return write_raster(path, draw_boxes(BOXES, 1000, 1000) * is_imaged, nodata=0)


def read_records(output):
    return json.loads(Path(f"{output}.deepscan.json").read_text())["rasters"]


@pytest.mark.parametrize("settings", [{}, {"patch_size": 130, "patch_overlap": 0.6}, {"gsd": 0.4}])
def test_stored_footprint_equals_inferred_footprint(tmp_path, settings):
    detections = predict(write_masked_raster(tmp_path / "a.tif", IS_IMAGED), **settings)
    other_tool_result = gpd.GeoDataFrame(detections.to_dict("list"), crs=detections.crs)
    stored, inferred = (
        deepscan.summarize(result, cell_size=50)["imaged_ha"].to_numpy()
        for result in (detections, other_tool_result)
    )
    assert inferred.sum() == pytest.approx(IS_IMAGED.mean(), rel=1e-3)
    assert stored == pytest.approx(inferred, rel=0.02 if "gsd" in settings else 1e-4)


def test_summarize_opens_no_raster(tmp_path, monkeypatch):
    image = draw_boxes(BOXES, 1000, 1000) * IS_IMAGED
    write_raster(tmp_path / "in/a.tif", image[..., :500])
    write_raster(tmp_path / "in/b.tif", image[..., 500:], shift_transform(500, 0))
    write_raster(tmp_path / "in/c.tif", image, shift_transform(5000, 0))
    deepscan.predict_to_file(tmp_path / "in", tmp_path / "out.gpkg", model=BlobDetector())
    monkeypatch.delattr(rasterio, "open")
    assert summarize_count_and_area(tmp_path / "out.gpkg") == [4, 2 * IS_IMAGED.mean()]


@pytest.mark.parametrize("sigma", [1.5, 4, 12])
def test_ragged_footprint_is_small_and_keeps_its_area(tmp_path, sigma):
    is_imaged = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=X.shape), sigma) > 0
    detections = predict(write_masked_raster(tmp_path / "a.tif", is_imaged))
    assert len(json.dumps(detections.attrs["rasters"])) < 8000
    imaged_ha = deepscan.summarize(detections, by=None)["imaged_ha"].sum()
    assert imaged_ha == pytest.approx(is_imaged.mean(), rel=0.01)


def test_resumed_run_stores_same_footprint(tmp_path, monkeypatch):
    path = write_masked_raster(tmp_path / "a.tif", IS_IMAGED)
    settings = {"model": FaultInjector(), "batch_size": 1, "patch_size": 300}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WINDOW_COUNTER", str(tmp_path / "counter"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("FAIL_AFTER", "5")
        deepscan.predict_to_file(path, "resumed.gpkg", **settings)
    summary = deepscan.predict_to_file(path, "resumed.gpkg", **settings)
    deepscan.predict_to_file(path, "expected.gpkg", **settings)
    assert 0 < summary.windows_run < summary.windows
    assert read_records("resumed.gpkg") == read_records("expected.gpkg")


def test_sharded_run_stores_same_footprint(tmp_path):
    path = write_raster(tmp_path / "a.tif", draw_boxes(BOXES, 1000, 1000) * IS_IMAGED)
    settings = {"model": BlobDetector(), "patch_size": 300}
    deepscan.predict_to_file(path, tmp_path / "expected.gpkg", **settings)
    output, parsed_settings = tmp_path / "sharded.gpkg", PredictSettings.parse(settings)
    for index in (2, 0, 1):
        run_shard(resolve_inputs(path), output, False, parsed_settings, Shard(index, 3))
    assert read_records(output) == read_records(tmp_path / "expected.gpkg")


def test_footprint_is_clipped_by_aoi(tmp_path):
    path = write_masked_raster(tmp_path / "a.tif", IS_IMAGED)
    detections = predict(path, aoi=create_map_features([(0, 0, 500, 450)]), patch_size=100)
    assert summarize_count_and_area(detections) == [1, IS_IMAGED[:450, :500].sum() / 1e6]


def test_truncated_tile_does_not_change_density(tmp_path):
    image = draw_boxes(BOXES, 1000, 1000)
    write_raster(tmp_path / "a.tif", image[..., :500], nodata=0)
    path = write_raster(tmp_path / "b.tif", image[..., 500:], shift_transform(500, 0), nodata=0)
    detections = predict(tmp_path)
    os.truncate(path, 20_000)
    assert summarize_count_and_area(detections) == [2, 1]
    assert summarize_count_and_area(detections, image=tmp_path) == [2, 1]
    with pytest.raises(RasterError, match=r"b\.tif"):
        deepscan.summarize(gpd.GeoDataFrame(detections.to_dict("list"), crs=detections.crs))


@pytest.mark.parametrize("directories", [("east", "west"), ("same", "same")])
def test_concat_distinguishes_rasters_with_same_name(tmp_path, monkeypatch, caplog, directories):
    results = []
    for index, directory in enumerate(directories):
        image = draw_boxes(BOXES[: index + 1], 1000, 1000)
        write_raster(tmp_path / directory / "ortho.tif", image, shift_transform(3000 * index, 0))
        monkeypatch.chdir(tmp_path / directory)
        results.append(predict("ortho.tif"))
    assert set(pd.concat([results[0], results[0]])["image_path"]) == {"ortho.tif"}
    combined = pd.concat(results)
    assert combined["image_path"].nunique() == 2 and set(results[0]["image_path"]) == {"ortho.tif"}
    combined.to_file(tmp_path / "both.gpkg")
    assert summarize_count_and_area(combined) == [3, 2]
    assert summarize_count_and_area(tmp_path / "both.gpkg") == [3, 2]
    assert not caplog.text


def test_sidecar_of_later_format_version_is_refused(tmp_path):
    path, output = write_masked_raster(tmp_path / "a.tif", IS_IMAGED), tmp_path / "out.gpkg"
    predict(path).to_file(output)
    sidecar = Path(f"{output}.deepscan.json")
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="format_version 2"):
        deepscan.summarize(output)
