"""Results are read correctly after their files are moved, edited or replaced."""

import shutil
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import deepscan
from tests.annotations.fixtures import create_map_features
from tests.detectors import BlobDetector
from tests.scenes import draw_boxes, shift_transform, write_raster

BOXES = [(10, 10, 30, 30), (40, 40, 80, 60)]


@pytest.fixture
def result_path(tmp_path, monkeypatch):
    """A result with two objects on 0.01 ha, predicted with a relative raster path."""
    write_raster(tmp_path / "2023/ortho.tif", draw_boxes(BOXES, 100, 100))
    monkeypatch.chdir(tmp_path / "2023")
    deepscan.predict_to_file("ortho.tif", "c.gpkg", model=BlobDetector(), label_dict={"Cow": 0})
    return tmp_path / "2023/c.gpkg"


def compute_density(result):
    return pytest.approx(deepscan.summarize(result)["count_per_ha"].sum(), rel=0.002)


def test_result_resolves_its_recorded_rasters(tmp_path, result_path, monkeypatch):
    in_memory = deepscan.predict_tile("ortho.tif", model=BlobDetector())
    write_raster(tmp_path / "2024/ortho.tif", draw_boxes([], 200, 200))
    monkeypatch.chdir(tmp_path / "2024")
    assert compute_density("../2023/c.gpkg") == 200 and compute_density(in_memory) == 200
    moved_directory = shutil.move(result_path.parent, tmp_path / "archive")
    assert compute_density(Path(moved_directory, "c.gpkg")) == 200
    Path(moved_directory, "ortho.tif").unlink()
    assert compute_density(Path(moved_directory, "c.gpkg")) == 200  # The footprint is stored.
    with pytest.raises(deepscan.DeepscanError, match="unknown without"):
        deepscan.sample(Path(moved_directory, "c.gpkg"), tmp_path / "check.gpkg")
    shutil.copy("ortho.tif", moved_directory)
    assert compute_density(Path(moved_directory, "c.gpkg")) == 200
    with pytest.raises(deepscan.DeepscanError, match="another size or position"):
        deepscan.sample(Path(moved_directory, "c.gpkg"), tmp_path / "check.gpkg")


def test_edited_and_added_features_are_measured(result_path):
    rows, edits = gpd.read_file(result_path), [(10, 10, 40, 40), (70, 70, 90, 90)]
    rows.loc[0, "geometry"] = create_map_features(edits).geometry[0]
    pd.concat([rows, create_map_features(edits[1:])[["geometry"]]]).to_file(result_path)
    table = deepscan.summarize(result_path, score_thresh=0.3)
    assert table[["label", "count"]].values.tolist() == [["Cow", 3]]
    assert table["total_area_m2"][0] == pytest.approx(9 + 8 + 4, rel=0.002)
    assert table["mean_diameter_m"][0] == pytest.approx(8 / 3, rel=0.002)
    assert (
        deepscan.evaluate(
            result_path, create_map_features([*edits, BOXES[1]]), iou_threshold=0.95
        ).f1
        == 1
    )


def test_replaced_file_logs_warning(tmp_path, result_path, caplog):
    gpd.read_file(result_path)[:1].to_file(result_path)
    assert compute_density(result_path) == 100 and "from 2 rows to 1" in caplog.text
    other_raster = write_raster(
        tmp_path / "b.tif", draw_boxes(BOXES, 100, 200), shift_transform(500, 0)
    )
    gpd.GeoDataFrame(deepscan.predict_tile(other_raster, model=BlobDetector())).to_file(result_path)
    assert compute_density(result_path) == 100 and "does not list" in caplog.text


def test_photos_without_crs_are_counted_by_image(tmp_path):
    for count, name in enumerate("abc"):
        Image.fromarray(draw_boxes(BOXES[:count], 100, 100).transpose(1, 2, 0)).save(
            tmp_path / f"{name}.png"
        )
    table = deepscan.summarize(
        deepscan.predict_tile(tmp_path, model=BlobDetector()), output=tmp_path / "a.csv"
    )
    assert [Path(name).stem for name in table["image_path"]] == ["a", "b", "c"]
    assert table["count"].tolist() == [0, 1, 2] and table["count_per_ha"].isna().all()
    deepscan.predict_to_file(tmp_path, tmp_path / "out.gpkg", model=BlobDetector(), image_gsd=0.1)
    table = deepscan.summarize(tmp_path / "out.gpkg")
    np.testing.assert_allclose(
        table[["count_per_ha", "total_area_m2"]].astype(float), [[0, 0], [100, 4], [200, 12]]
    )
    assert shapely.is_missing(table.geometry).all()
