"""Edits of a check file give a right interval or none."""

import json
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import deepscan
from deepscan.annotations.plots import get_labeled_plots
from deepscan.errors import InputError
from tests.annotations.fixtures import create_map_features
from tests.checking import build_survey, edit_layer, replace_objects, select_centered_in

ESTIMATE_COLUMNS = ["estimate", "estimate_low", "estimate_high"]


class CheckedSurvey:
    """A survey with 20 plots, of about 10 objects each."""

    def __init__(self, directory, transform=lambda frame: frame):
        self.detections, self.truth = map(transform, build_survey(directory))
        self.path = directory / "check.gpkg"
        self.plots = deepscan.sample(self.detections, self.path, plot_size=7)

    def correct(self, plots):
        """Correct the objects of `plots`, and keep the detections of the others."""
        other_plots = self.plots.drop(plots.index)
        parts = (
            select_centered_in(self.truth, plots),
            select_centered_in(self.detections, other_plots),
        )
        edit_layer(self.path, "objects", lambda _: pd.concat(parts, ignore_index=True))

    def mark_reviewed(self, plots):
        status = np.where(self.plots.index.isin(plots.index), "reviewed", "pending")
        edit_layer(self.path, "plots", lambda layer: layer.assign(status=status))

    def summarize(self, detections=None):
        detections = self.detections if detections is None else detections
        return deepscan.summarize(detections, checked=self.path, by=None).iloc[0]

    def assert_no_interval(self, note, detections=None):
        row = self.summarize(detections)
        assert row[ESTIMATE_COLUMNS].isna().all() and note in row["estimate_note"]


@pytest.fixture
def survey(tmp_path):
    return CheckedSurvey(tmp_path)


def test_new_plots_are_pending_with_checkbox_style(survey):
    assert set(gpd.read_file(survey.path, layer="plots")["status"]) == {"pending"}
    with closing(sqlite3.connect(survey.path)) as connection:
        styles = dict(connection.execute("SELECT f_table_name, styleQML FROM layer_styles"))
    widget = ElementTree.fromstring(styles["plots"]).find(".//field[@name='status']/editWidget")
    options = {option.get("name"): option.get("value") for option in widget.iter("Option")}
    assert widget.get("type") == "CheckBox"
    assert (options["CheckedState"], options["UncheckedState"]) == ("reviewed", "pending")


def test_stopping_early_equals_deleting_or_not_marking_remaining_plots(survey):
    survey.correct(survey.plots[:12])
    inferred = survey.summarize()
    assert inferred["plots_checked"] == 12 and "last 8 plots" in inferred["estimate_note"]
    assert inferred["estimate_low"] < len(survey.truth) < inferred["estimate_high"]
    survey.mark_reviewed(survey.plots[:12])
    marked = survey.summarize()
    assert len(get_labeled_plots(deepscan.read_annotations(survey.path))) == 12
    edit_layer(survey.path, "plots", lambda plots: plots[:12][::-1].drop(columns="status"))
    for row in (marked, survey.summarize()):
        assert row[ESTIMATE_COLUMNS].tolist() == pytest.approx(inferred[ESTIMATE_COLUMNS].tolist())


def test_reviewed_plots_count_without_edits(survey):
    survey.mark_reviewed(survey.plots)
    row = survey.summarize()
    assert row["estimate_low"] < row["estimate"] == len(survey.detections) < row["estimate_high"]


def test_skipped_plots_of_poor_model_give_no_interval(survey):
    survey.detections = survey.detections[::2]
    survey.plots = deepscan.sample(survey.detections, survey.path, plot_size=7, overwrite=True)
    survey.correct(survey.plots[1::2])
    survey.assert_no_interval("plots have no edit")


def test_layer_that_covers_half_of_plots_gives_no_interval(survey):
    west_half = survey.truth[survey.truth.centroid.x < survey.truth.centroid.x.median()]
    west_half.to_file(survey.path, layer="objects")
    survey.assert_no_interval("no object left")


@pytest.mark.parametrize("distance", [0.001, 0.05, 0.3])
def test_moved_layer_is_not_an_edit(survey, distance):
    edit_layer(
        survey.path, "objects", lambda rows: rows.set_geometry(rows.translate(distance, distance))
    )
    survey.assert_no_interval("nothing in the plots was edited")


def test_pasted_detections_give_no_interval(survey):
    pasted = select_centered_in(survey.detections, survey.plots)
    survey.correct(survey.plots)
    survey.mark_reviewed(survey.plots)
    edit_layer(survey.path, "objects", lambda rows: pd.concat([rows, pasted], ignore_index=True))
    survey.assert_no_interval("duplicates")


@pytest.mark.parametrize("copied_count", [20, 6])
def test_corrections_copied_into_result_give_no_interval(survey, copied_count):
    survey.correct(survey.plots)
    survey.mark_reviewed(survey.plots)
    plots, detections = survey.plots[:copied_count], survey.detections
    corrections = select_centered_in(survey.truth, plots)
    remaining = detections.drop(select_centered_in(detections, plots).index)
    result = pd.concat([remaining, corrections.assign(image_path=detections["image_path"][0])])
    survey.assert_no_interval("corrected in these plots too", result.reset_index(drop=True))


def test_objects_collected_by_plot_are_counted_by_part(tmp_path):
    survey = CheckedSurvey(tmp_path, lambda frame: frame.assign(label="Oak"))
    survey.correct(survey.plots)
    expected = survey.summarize()[ESTIMATE_COLUMNS].tolist()
    collected = [
        shapely.MultiPolygon(
            select_centered_in(survey.truth, survey.plots[i : i + 1]).geometry.values
        )
        for i in range(20)
    ]
    gpd.GeoDataFrame(geometry=collected, crs=survey.truth.crs).to_file(survey.path, layer="objects")
    assert survey.summarize()[ESTIMATE_COLUMNS].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("column", ["label", "cropmodel_label"])
def test_classifier_corrections_count_in_either_column(tmp_path, column):
    detections, _ = build_survey(tmp_path)
    classes = np.where(detections["label"] == "Ash", "Dead", "Alive")
    detections = detections.assign(label="Tree", cropmodel_label=classes)
    deepscan.sample(detections, path := tmp_path / "check.gpkg", plots=36, plot_size=10)

    def correct_classes(objects):
        objects.loc[objects.index[objects["cropmodel_label"] == "Dead"][11:], column] = "Alive"
        return objects

    edit_layer(path, "objects", correct_classes)
    edit_layer(path, "plots", lambda plots: plots.assign(status="reviewed"))
    table = deepscan.summarize(detections, checked=path, by="cropmodel_label")
    assert table["estimate"].tolist() == [len(detections) - 11, 11]
    assert deepscan.summarize(detections, checked=path)["estimate"].tolist() == [len(detections)]


def test_upper_case_columns_are_read(survey):
    survey.correct(survey.plots[:12])
    survey.mark_reviewed(survey.plots[:12])
    expected = survey.summarize()
    for layer in ("plots", "objects"):
        edit_layer(
            survey.path,
            layer,
            lambda rows: rows.rename(columns=str.upper).set_geometry("GEOMETRY"),
        )
    assert survey.summarize().equals(expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plots: plots.drop(columns="plot_id"), "plot_id is missing"),
        (lambda plots: plots.assign(plot_id=plots["plot"]), "plot_id is missing or changed"),
        (lambda plots: plots.assign(record=json.dumps({"version": 2})), "version 2.*Upgrade"),
    ],
)
def test_missing_plot_id_and_later_version_are_refused(survey, edit, message):
    edit_layer(survey.path, "plots", edit)
    for read in (survey.summarize, lambda: deepscan.read_annotations(survey.path)):
        with pytest.raises(InputError, match=message):
            read()


def test_certain_plots_come_first_and_keep_their_weight(tmp_path):
    detections, truth = build_survey(tmp_path)
    boxes = [(x, y, x + 1, y + 1) for x in range(2, 68, 2) for y in range(2, 68, 2)]
    colony = create_map_features(boxes).assign(label="Oak")
    detections = pd.concat([detections, colony[::2].assign(image_path=detections["image_path"][0])])
    plots = deepscan.sample(detections, path := tmp_path / "check.gpkg", plot_size=7)
    assert plots["detected"][0] > 500
    replace_objects(path, truth := pd.concat([truth, colony]))
    edit_layer(path, "plots", lambda plots: plots[:12])
    row = deepscan.summarize(detections, checked=path, by=None).iloc[0]
    assert (
        len(truth) - 250
        < row["estimate_low"]
        < len(truth)
        < row["estimate_high"]
        < len(truth) + 350
    )
