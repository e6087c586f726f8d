"""A corrected check file from release 0.2.0, which stored no format version.

`check-unversioned/` holds that file and the release's results for it. Neither is ever regenerated.
"""

import json
import lzma
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import deepscan
from deepscan.errors import InputError
from tests import scenes

STORED_DIRECTORY = Path(__file__).parent / "check-unversioned"
SAMPLE_SETTINGS = {"plots": 12, "plot_size": 8}
METRIC_NAMES = ["tp", "fp", "fn", "plots", "precision", "recall", "f1"]


def create_survey(directory):
    """Write a 40 m raster and return its detections and ground truth, without random numbers."""
    indices = np.array([index for index in range(400) if index * index % 11 != 3])
    x, y = indices % 20 * 20 + indices % 7, indices // 20 * 20 + indices % 5
    boxes = np.c_[x, y, x + 9 + indices % 3, y + 10]
    rows, columns = np.mgrid[:400, :400]
    image = np.uint8([10 + (rows * 7 + columns * band) % 30 for band in (3, 5, 11)])
    for left, top, right, bottom in boxes:
        image[0, top:bottom, left:right] = 240
    raster = scenes.write_raster(directory / "ortho.tif", image)
    corners = boxes * (0.1, -0.1, 0.1, -0.1) + (400_000, 3_280_000) * 2
    objects = gpd.GeoDataFrame(
        {"label": np.where(indices % 3, "Oak", "Ash")},
        geometry=shapely.box(*corners.T),
        crs="EPSG:32617",
    )
    detections = objects[indices % 7 != 0].assign(image_path=raster, score=0.5)
    return detections.reset_index(drop=True), objects[indices % 13 != 0]


def read_records(path):
    return [json.loads(text) for text in gpd.read_file(path, layer="plots")["record"]]


def replace_third_record(path, transform):
    plots = gpd.read_file(path, layer="plots")
    plots.loc[2, "record"] = transform(plots.loc[2, "record"])
    plots.to_file(path, layer="plots")


@pytest.fixture
def detections(tmp_path):
    return create_survey(tmp_path)[0]


@pytest.fixture
def check_path(tmp_path, detections):
    path = tmp_path / "check.gpkg"
    path.write_bytes(lzma.decompress((STORED_DIRECTORY / "check.gpkg.xz").read_bytes()))
    return path


@pytest.fixture
def expected():
    return json.loads((STORED_DIRECTORY / "expected.json").read_bytes())


def test_summarize_reproduces_stored_estimates(detections, check_path, expected):
    table = deepscan.summarize(detections, checked=check_path)
    expected_table = pd.DataFrame(expected["summarize"])
    assert expected_table["estimate_low"].notna().all()
    # The release used another interval. The present one must stay close to it.
    interval_columns = expected_table.filter(regex="_low$|_high$|plots_to_halve").columns
    stored_table = expected_table.drop(columns=interval_columns)
    pd.testing.assert_frame_equal(
        pd.DataFrame(table[stored_table.columns]), stored_table, check_dtype=False, rtol=1e-6
    )
    for column in ("estimate_low", "estimate_high"):
        np.testing.assert_allclose(table[column], expected_table[column], rtol=0.1)


def test_read_annotations_reproduces_stored_rows_and_plots(check_path, expected):
    annotations = deepscan.read_annotations(check_path)
    assert (
        annotations[[*scenes.BOX_COLUMNS, "label"]].to_numpy().tolist() == expected["annotations"]
    )
    assert set(annotations["image_path"]) == {str(check_path.with_name("ortho.tif"))}
    plot_bounds = {
        plot_id: list(shapely.from_wkt(wkt).bounds)
        for plot_id, _, wkt in annotations.attrs["plots"]
    }
    assert plot_bounds == expected["plot_bounds"]


def test_evaluate_reproduces_stored_metrics(detections, check_path, expected):
    scores = deepscan.evaluate(detections, check_path)
    metrics = {name: getattr(scores, name) for name in METRIC_NAMES}
    assert metrics == pytest.approx(expected["evaluate"])


def test_new_records_have_stored_keys(detections, check_path):
    new_path = check_path.with_name("new.gpkg")
    deepscan.sample(detections, new_path, **SAMPLE_SETTINGS)
    new_record, stored_record = read_records(new_path)[0], read_records(check_path)[0]
    assert list(new_record)[: len(stored_record)] == list(stored_record)
    (new_raster,) = new_record["rasters"].values()
    (stored_raster,) = stored_record["rasters"].values()
    assert new_raster.keys() >= stored_raster.keys()


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda text: text[:254], "not valid JSON"),
        (lambda text: "[1, 2]", "not a JSON object"),
        (lambda text: text.replace('"chance"', '"odds"'), "key 'chance': Field required"),
        (lambda text: text.replace('"drawn": 12', '"drawn": "many"'), "key 'drawn': .*integer"),
        (lambda text: text.replace('"outline": [', '"outline": [0, '), "key 'outline': .*5 items"),
    ],
)
def test_invalid_record_error_names_file_plot_and_cause(detections, check_path, transform, cause):
    replace_third_record(check_path, transform)
    message = rf"check\.gpkg, plot 3: cannot parse the column record .*{cause}"
    with pytest.raises(InputError, match=message):
        deepscan.summarize(detections, checked=check_path)
    with pytest.raises(InputError, match=message):
        deepscan.read_annotations(check_path)


@pytest.mark.parametrize("blank", [None, "", " "])
def test_blank_record_marks_plot_as_not_random(detections, check_path, blank):
    replace_third_record(check_path, lambda text: blank)
    table = deepscan.summarize(detections, checked=check_path)
    assert table["estimate_note"].str.contains("1 of the plots were not drawn at random").all()
