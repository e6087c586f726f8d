"""Labeled plots, confidence intervals and model comparison."""

import numpy as np
import pandas as pd
import pytest

import deepscan
from deepscan.annotations.plots import (
    filter_to_plots,
    find_partly_labeled_images,
    get_labeled_plots,
)
from deepscan.errors import InputError
from deepscan.evaluation import compare
from deepscan.io.image_resolver import ImageResolver
from tests import scenes
from tests.annotations.fixtures import create_map_features
from tests.checking import build_survey, edit_layer, replace_objects, select_centered_in
from tests.detectors import BlobDetector
from tests.evaluation.helpers import create_box_row, create_box_table, get_counts


def test_only_plots_left_in_check_file_are_scored(tmp_path):
    predictions, truth = build_survey(tmp_path)
    plots = deepscan.sample(predictions, path := tmp_path / "check.gpkg", plot_size=7)[:9]
    replace_objects(path, truth)
    edit_layer(path, "plots", lambda rows: rows[:9])
    expected = get_counts(
        deepscan.evaluate(select_centered_in(predictions, plots), select_centered_in(truth, plots))
    )
    labels = deepscan.read_annotations(path)
    for source, aoi in ((path, None), (labels, None), (truth, plots), (truth, path)):
        assert get_counts(deepscan.evaluate(predictions, source, aoi=aoi)) == pytest.approx(
            expected, abs=1
        )
    halves = [filter_to_plots(labels, get_labeled_plots(labels)[index::2]) for index in (0, 1)]
    half_counts = [get_counts(deepscan.evaluate(predictions, half)) for half in halves]
    assert np.sum(half_counts, axis=0) == pytest.approx(expected, abs=1)
    with pytest.raises(InputError, match="covers none"):
        deepscan.evaluate(predictions, truth, aoi=create_map_features([(900, 0, 990, 90)]))
    (tmp_path / "a.tif").unlink()
    assert get_counts(deepscan.evaluate(predictions, path)) == pytest.approx(expected, abs=1)


def test_predictions_in_plot_without_labels_are_false_positives(tmp_path):
    predictions, _ = build_survey(tmp_path)
    plots = deepscan.sample(predictions, path := tmp_path / "check.gpkg", plot_size=7)
    edit_layer(path, "objects", lambda rows: rows[:0])
    assert deepscan.read_annotations(path).attrs["empty_images"] == [str(tmp_path / "a.tif")]
    assert get_counts(deepscan.evaluate(predictions, path)) == pytest.approx(
        (0, plots.detected.sum(), 0), abs=2
    )


@pytest.mark.parametrize("label_extent", ["everywhere", "in the plots"])
def test_plot_edges_add_no_errors(tmp_path, label_extent):
    predictions, _ = build_survey(tmp_path)
    offsets = np.random.default_rng(0).uniform(-0.15, 0.15, (len(predictions), 2))
    shifted = [
        predictions.geometry[[index]].translate(*offset)[index]
        for index, offset in enumerate(offsets)
    ]
    truth = predictions[["label"]].set_geometry(shifted, crs=predictions.crs)
    plots = create_map_features(
        [(x, y, x + 30, y + 30) for x in range(5, 570, 40) for y in range(5, 570, 40)]
    )
    clipped_evaluation = deepscan.evaluate(
        select_centered_in(predictions, plots), select_centered_in(truth, plots)
    )
    labels = truth if label_extent == "everywhere" else select_centered_in(truth, plots)
    evaluation = deepscan.evaluate(predictions, labels, aoi=plots)
    assert evaluation.fn == 0 and evaluation.fp <= (
        0 if label_extent == "everywhere" else clipped_evaluation.fp / 2
    )
    assert clipped_evaluation.fp > 5 and clipped_evaluation.fn > 5


def test_partly_labeled_raster_logs_warning(tmp_path, caplog):
    squares = scenes.generate_boxes(0, 300, sides=(10, 20))
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes(squares))
    predictions, few_labels = (
        create_box_table(squares, raster),
        create_box_table([s for s in squares if max(s) < 400], raster),
    )
    deepscan.evaluate(predictions, predictions)
    deepscan.evaluate(predictions, few_labels, aoi="all")
    assert not caplog.text
    deepscan.evaluate(predictions, few_labels)
    assert "pass them as aoi" in caplog.text
    flagged_images = [
        find_partly_labeled_images(deepscan.read_annotations(table), ImageResolver())
        for table in (predictions, few_labels)
    ]
    assert flagged_images == [[], [raster]]


def simulate_clustered_errors(rng, image_count=24):
    """Return predictions and labels, with a recall that varies by image around a mean of 0.6."""
    truth = pd.concat(
        [create_box_table(create_box_row(20), f"{index}.tif") for index in range(image_count)]
    )
    recall = rng.beta(3, 2, image_count).repeat(20)
    return truth[rng.random(len(truth)) < recall], truth


def test_intervals_cover_true_value_with_clustered_errors():
    rng = np.random.default_rng(0)
    records = [deepscan.evaluate(*simulate_clustered_errors(rng)).to_dict() for _ in range(30)]
    assert sum(record["f1_low"] < 0.75 < record["f1_high"] for record in records) >= 27
    assert (
        sum(record["count_bias_low"] < -0.4 < record["count_bias_high"] for record in records) >= 27
    )
    assert max(record["f1_high"] - record["f1_low"] for record in records) < 0.25
    assert "counts too few" in repr(deepscan.evaluate(*simulate_clustered_errors(rng)))


def test_small_label_count_sets_too_few_labels():
    evaluation = deepscan.evaluate(
        create_box_table(create_box_row(12)), create_box_table(create_box_row(12))
    )
    assert evaluation.too_few_labels and "too few labels to tell" in repr(evaluation)
    assert evaluation.f1 == 1 and not evaluation.f1_low > 0.9


def test_compare_detects_paired_difference():
    predictions, truth = simulate_clustered_errors(np.random.default_rng(0))
    before, after = (
        deepscan.evaluate(table, truth)
        for table in (predictions[predictions.xmin > 20], predictions)
    )
    assert before.f1_high > after.f1_low  # The unpaired intervals overlap.
    assert compare(before, after).f1_gain == pytest.approx(after.f1 - before.f1)
    verdicts = [
        compare(*pair).verdict for pair in ((before, after), (after, before), (after, after))
    ]
    assert verdicts == ["better", "worse", "about the same"]
    small_evaluations = [
        deepscan.evaluate(
            create_box_table(create_box_row(count)), create_box_table(create_box_row(9))
        )
        for count in (5, 8)
    ]
    assert compare(*small_evaluations).verdict == "too few labels to tell"
    with pytest.raises(InputError, match="same labels"):
        compare(before, small_evaluations[0])


@pytest.mark.parametrize(("gsd", "factor", "expected_gsd"), [(None, 2, 0.2), (0.2, 0.5, 0.1)])
def test_size_mismatch_suggests_gsd(tmp_path, gsd, factor, expected_gsd):
    squares = [(x, 40, x + 20, 60) for x in range(20, 380, 50)]
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes(squares, 400, 100))
    predictions, truth = (
        deepscan.predict_tile(raster, model=BlobDetector(), gsd=gsd),
        create_map_features(squares),
    )
    assert "gsd" not in repr(deepscan.evaluate(predictions, truth))
    evaluation = deepscan.evaluate(predictions, truth.set_geometry(truth.scale(factor, factor)))
    assert evaluation.suggested_gsd == expected_gsd and f"gsd={expected_gsd}" in repr(evaluation)
