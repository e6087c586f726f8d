"""Drawing plots with `sample`, and estimating totals from them with `summarize`."""

import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import deepscan
from deepscan.annotations.plots import get_labeled_plots
from deepscan.annotations.reader import read_plot_ids
from deepscan.cli import main
from deepscan.errors import InputError, OutputError, SettingsError
from tests import scenes
from tests.annotations.fixtures import create_map_features
from tests.checking import build_survey, edit_layer, replace_objects, select_centered_in
from tests.detectors import BlobDetector

INTERVAL_COLUMNS = ["estimate_low", "estimate_high"]


@pytest.fixture
def checked(tmp_path):
    detections, truth = build_survey(tmp_path)
    deepscan.sample(detections, tmp_path / "check.gpkg", plot_size=7)
    replace_objects(tmp_path / "check.gpkg", truth)
    return detections, truth, tmp_path / "check.gpkg"


def test_sample_is_deterministic_and_includes_detections(tmp_path):
    detections, _ = build_survey(tmp_path)
    path = tmp_path / "check.gpkg"
    plots = deepscan.sample(detections, path, plot_size=7)
    objects = gpd.read_file(path, layer="objects")
    assert len(plots) == 20 and plots.union_all().area == pytest.approx(plots.area.sum())
    assert len(objects) == plots["detected"].sum() == len(select_centered_in(detections, plots))
    with pytest.raises(OutputError, match="already exists"):
        deepscan.sample(detections, path)
    assert deepscan.sample(detections, path, plot_size=7, overwrite=True).equals(plots)
    second_draw = deepscan.sample(detections, path, plot_size=7, seed=1, overwrite=True)
    assert not {*second_draw["plot_id"]} & {*plots["plot_id"]}
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.tif", "check.gpkg"]


def test_interval_contains_true_count_of_each_class(checked):
    detections, truth, path = checked
    table = deepscan.summarize(detections, checked=path).set_index("label")
    true_counts = truth["label"].value_counts()[table.index]
    assert ((table["estimate_low"] < true_counts) & (true_counts < table["estimate_high"])).all()
    totals = deepscan.summarize(detections, checked=path, by=None).iloc[0]
    assert totals["estimate"] == pytest.approx(table["estimate"].sum())
    assert totals["estimate_per_ha"] == pytest.approx(totals["estimate"] / 0.36, rel=1e-3)
    assert totals["plots_checked"] == 20 and 20 < totals["plots_to_halve"] <= 60
    with pytest.raises(SettingsError, match="whole survey"):
        deepscan.summarize(detections, checked=path, cell_size=10)


def test_second_draw_narrows_interval(checked):
    detections, truth, path = checked
    first = deepscan.summarize(detections, checked=path, by=None).iloc[0]
    second_path = path.with_name("more.gpkg")
    deepscan.sample(detections, second_path, int(first["plots_to_halve"]), 7, seed=1)
    replace_objects(second_path, truth)
    combined = deepscan.summarize(detections, checked=[path, second_path], by=None).iloc[0]
    assert (
        0.3
        < np.ptp(combined[INTERVAL_COLUMNS].to_numpy()) / np.ptp(first[INTERVAL_COLUMNS].to_numpy())
        < 0.75
    )
    plots = pd.concat(gpd.read_file(file, layer="plots") for file in (path, second_path))
    assert len(deepscan.read_annotations([path, second_path])) == len(
        select_centered_in(truth, plots)
    )


@pytest.mark.parametrize("case", ["fill", "aoi", "tiles", "local", "degrees", "nothing found"])
def test_census_gives_exact_total_after_files_move(tmp_path, case):
    boxes = scenes.generate_boxes(0, 60, 330, 200, (10, 16))
    image, options, directory = scenes.draw_boxes(boxes, 330, 200), {}, tmp_path / "old"
    if case == "fill":
        image[:, :, 250:] = 0
    if case == "aoi":
        options["aoi"] = create_map_features([(0, 0, 250, 200)])
    if case == "degrees":
        options["output_crs"] = 4326
    if case == "nothing found":
        image = scenes.draw_boxes([], 330, 200)
    crs = 'LOCAL_CS["Site",UNIT["metre",1]]' if case == "local" else scenes.CRS
    for left, right in [(0, 170), (170, 330)] if case == "tiles" else [(0, 330)]:
        transform = scenes.shift_transform(left, 0)
        scenes.write_raster(
            directory / f"in/{left}.tif", image[:, :, left:right], transform, crs, nodata=0
        )
    deepscan.predict_to_file(
        directory / "in", directory / "out.gpkg", model=BlobDetector(), **options
    )
    plots = deepscan.sample(directory / "out.gpkg", directory / "check.gpkg", plot_size=10)
    assert plots.area.sum() == pytest.approx(500 if case in ("fill", "aoi") else 660)
    truth = create_map_features([*boxes, (1, 1, 5, 5)]).set_crs(plots.crs, allow_override=True)
    replace_objects(directory / "check.gpkg", truth)

    directory = shutil.move(directory, tmp_path / "new")
    total = len(select_centered_in(truth, plots))
    table = deepscan.summarize(directory / "out.gpkg", checked=directory / "check.gpkg")
    assert table[["estimate", *INTERVAL_COLUMNS]].to_numpy().tolist() == [[total] * 3]
    scores = deepscan.evaluate(directory / "out.gpkg", directory / "check.gpkg")
    assert abs(scores.tp + scores.fn - total) <= 1 and scores.plots == len(plots)
    labeled_plots = get_labeled_plots(deepscan.read_annotations(directory / "check.gpkg"))
    assert sum(plot.outline.area for plot in labeled_plots) == pytest.approx(plots.area.sum() * 100)


def move_first_plot(plots):
    return plots.set_geometry([*plots.translate(1)[:1], *plots.geometry[1:]], crs=plots.crs)


def add_manual_plot(plots):
    return pd.concat([plots, create_map_features([(0, 0, 30, 30)])])


@pytest.mark.parametrize(
    ("edit", "note"),
    [
        (lambda plots: plots[:5], "too few plots"),
        (move_first_plot, "moved"),
        (lambda plots: plots.set_geometry(plots.scale(0.9, 0.9)), "reshaped"),
        (lambda plots: pd.concat([plots, plots[:1]]), "copied"),
        (add_manual_plot, "not drawn at random"),
        (lambda plots: plots[["geometry"]], "not drawn at random"),
        (lambda plots: plots.nlargest(10, "detected"), "do not look random"),
        (lambda plots: plots[:12], None),
        (lambda plots: plots.to_crs(4326), None),
    ],
)
def test_interval_requires_random_plots(checked, caplog, edit, note):
    detections, _, path = checked
    edit_layer(path, "plots", edit)
    row = deepscan.summarize(detections, checked=path, by=None).iloc[0]
    assert row[INTERVAL_COLUMNS].isna().tolist() == [bool(note)] * 2
    assert not note or (note in row["estimate_note"] and note in caplog.text)


def test_unedited_file_gives_no_estimate_and_few_edits_give_warning(tmp_path):
    detections, _ = build_survey(tmp_path)
    deepscan.sample(detections, path := tmp_path / "check.gpkg", plot_size=7)
    edit_layer(path, "objects", lambda objects: objects[["label", "geometry"]][::-1].to_crs(4326))
    table = deepscan.summarize(detections, checked=path)
    assert table[["estimate", *INTERVAL_COLUMNS]].isna().all(axis=None)
    edit_layer(path, "objects", lambda objects: objects[1:])
    assert (
        "19 of 20 plots have no edit"
        in deepscan.summarize(detections, checked=path).estimate_note[0]
    )


def test_training_plots_give_no_estimate(checked, tmp_path, caplog):
    _, truth, path = checked
    detections = deepscan.predict_tile(tmp_path / "a.tif", model=BlobDetector())
    assert (
        deepscan.summarize(detections, checked=path, by=None)[INTERVAL_COLUMNS]
        .notna()
        .all(axis=None)
    )
    detections.attrs["trained_on"] = read_plot_ids(deepscan.read_annotations(path))
    assert detections.attrs["trained_on"] == read_plot_ids(path) and len(read_plot_ids(path)) == 20
    pd.concat([detections[:9], detections[9:]]).to_file(result := tmp_path / "new.gpkg")
    row = deepscan.summarize(result, checked=path, by=None).iloc[0]
    assert (
        row[["estimate", *INTERVAL_COLUMNS]].isna().all() and "trained on" in row["estimate_note"]
    )
    deepscan.evaluate(result, path)
    assert "will score worse elsewhere" in caplog.text
    deepscan.sample(result, new_check_path := tmp_path / "fresh.gpkg", plot_size=7)
    replace_objects(new_check_path, truth)
    assert (
        deepscan.summarize(result, checked=new_check_path, by=None)[INTERVAL_COLUMNS]
        .notna()
        .all(axis=None)
    )


def test_check_file_of_another_survey_is_rejected(checked, tmp_path):
    _, _, path = checked
    with pytest.raises(InputError, match="imagery in its plots is not the same"):
        deepscan.summarize(build_survey(tmp_path / "later", seed=1)[0], checked=path)
    partial_result = deepscan.predict_tile(
        tmp_path / "a.tif", model=BlobDetector(), aoi=create_map_features([(0, 0, 500, 600)])
    )
    with pytest.raises(InputError, match=r"covered 0\.36"):
        deepscan.summarize(partial_result, checked=path)


def test_undetected_class_gets_row(checked):
    detections, _, path = checked
    edit_layer(path, "objects", lambda rows: rows.assign(label=["Elm", *rows["label"][1:]]))
    elm = deepscan.summarize(detections, checked=path).set_index("label").loc["Elm"]
    assert elm["count"] == 0 and elm["estimate"] >= 1 and elm[INTERVAL_COLUMNS].isna().all()


def test_unsampled_colony_gives_no_interval(tmp_path):
    detections, truth = build_survey(tmp_path)
    colony = pd.concat([create_map_features([(10, 10, 20, 20)], label=["Oak"])] * 900)
    detections = pd.concat([detections, colony.assign(image_path=detections["image_path"][0])])
    deepscan.sample(detections, path := tmp_path / "check.gpkg", plot_size=7)
    replace_objects(path, truth)
    edit_layer(
        path, "plots", lambda plots: plots[plots.disjoint(shapely.centroid(colony.union_all()))]
    )
    row = deepscan.summarize(detections, checked=path, by=None).iloc[0]
    assert row[INTERVAL_COLUMNS].isna().all() and row["estimate_note"]


def test_cli_samples_summarizes_and_evaluates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    detections, truth = build_survey(tmp_path)
    detections.to_file("found.gpkg")
    assert main(["sample", "found.gpkg", "-o", "check.gpkg", "plots=12", "plot_size=8"]) == 0
    replace_objects("check.gpkg", truth)
    for arguments in (["--checked", "check.gpkg"], ["checked=check.gpkg", "--overwrite"]):
        assert main(["summarize", "found.gpkg", *arguments, "-o", "table.csv"]) == 0
        assert "more plots would halve" in capsys.readouterr().err
    assert pd.read_csv("table.csv")["plots_checked"].tolist() == [12, 12]
    assert main(["evaluate", "found.gpkg", "check.gpkg"]) == 0
    assert "inside 12 plot(s)" in capsys.readouterr().out
    assert main(["summarize", "found.gpkg", "--checked", "found.gpkg"]) == 1
