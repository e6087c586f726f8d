"""Matching rules and metrics."""

import json
from math import isnan

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.optimize import linear_sum_assignment

import deepscan
from deepscan.errors import InputError, SettingsError
from tests import scenes
from tests.evaluation.helpers import create_box_row, create_box_table, get_counts


def test_predictions_on_empty_image_are_false_positives(tmp_path):
    pd.concat(
        [create_box_table(create_box_row(2), "A"), create_box_table([(0, 0, 0, 0)], "B")]
    ).to_csv(tmp_path / "labels.csv")
    for truth in (tmp_path / "labels.csv", deepscan.read_annotations(tmp_path / "labels.csv")):
        assert get_counts(deepscan.evaluate(create_box_table(create_box_row(1), "B"), truth)) == (
            0,
            1,
            2,
        )


def test_pooled_metrics_and_image_means_are_separate():
    truth = pd.concat(
        [create_box_table(create_box_row(1), "A"), create_box_table(create_box_row(9), "B")]
    )
    evaluation = deepscan.evaluate(
        pd.concat(
            [create_box_table(create_box_row(1), "A"), create_box_table(create_box_row(1), "B")]
        ),
        truth,
    )
    assert (evaluation.recall, round(evaluation.mean_image_recall, 3)) == (0.2, 0.556)
    assert evaluation.per_image["fn"].to_dict() == {"A": 0, "B": 8}
    assert "Pooled" in repr(evaluation) and "0.556" in repr(evaluation)


def test_metric_with_zero_denominator_is_nan():
    evaluation = deepscan.evaluate(
        create_box_table(create_box_row(2), score=0.5), create_box_table([(0, 0, 0, 0)])
    )
    assert (
        evaluation.precision == 0
        and isnan(evaluation.recall)
        and isnan(evaluation.average_precision)
    )
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["recall"] is None
    evaluation = deepscan.evaluate(create_box_table([]), create_box_table(create_box_row(2)))
    assert evaluation.recall == 0 and isnan(evaluation.precision)


def test_pooled_metrics_ignore_class():
    truth = create_box_table(create_box_row(2), label=["Alive", "Dead"])
    evaluation = deepscan.evaluate(
        create_box_table(create_box_row(2), label="Alive", score=[0.9, 0.8]), truth
    )
    assert (evaluation.f1, evaluation.label_accuracy) == (1, 0.5)
    table = evaluation.per_class[["tp", "fp", "fn", "average_precision"]]
    assert table.T.to_dict("list") == {"Alive": [1, 1, 0, 1], "Dead": [0, 0, 1, 0]}


def test_match_is_one_to_one_and_strictly_above_iou_threshold():
    truth = create_box_table([(0, 0, 10, 10)])
    evaluation = deepscan.evaluate(
        create_box_table([(0, 0, 10, 10), (0, 0, 10, 9)], score=[0.2, 0.9]), truth
    )
    assert evaluation.predictions["matched"].tolist() == [False, True]
    assert evaluation.predictions["iou"][1] == 0.9
    assert deepscan.evaluate(create_box_table([(0, 0, 10, 4)]), truth).tp == 0
    assert deepscan.evaluate(create_box_table([(0, 0, 10, 4)]), truth, iou_threshold=0.39).tp == 1


def test_matching_reassigns_prediction_to_maximize_matches():
    predictions = create_box_table([(1, 0, 11, 10), (-3, 0, 7, 10)], score=[0.9, 0.8])
    evaluation = deepscan.evaluate(predictions, create_box_table([(0, 0, 10, 10), (4, 0, 14, 10)]))
    assert evaluation.predictions["truth_index"].tolist() == [1, 0]


def test_polygons_match_by_outline_unless_one_input_is_boxes():
    lower, upper = (
        gpd.GeoDataFrame(
            {"image_path": ["a"]}, geometry=[shapely.Polygon([(0, 0), (9, 9), corner])]
        )
        for corner in ((9, 0), (0, 9))
    )
    assert deepscan.evaluate(lower, upper).tp == 0
    assert deepscan.evaluate(lower, upper, compare="boxes").tp == 1
    assert deepscan.evaluate(create_box_table([(0, 0, 9, 9)], "a"), upper, 0.9).tp == 1


def test_invalid_settings_are_rejected():
    points = pd.DataFrame({"x": [1], "y": [1], "image_path": "a.tif"})
    with pytest.raises(SettingsError, match="iou_threshold=40"):
        deepscan.evaluate(points, points, 40)
    with pytest.raises(SettingsError, match="compare=points"):
        deepscan.evaluate(points, points, compare="boxes")
    with pytest.raises(InputError, match="score column"):
        deepscan.evaluate(points, points, score_thresh=0.5)
    with pytest.raises(InputError, match="pixel size"):
        deepscan.evaluate(points, points, distance_unit="metres")


def generate_overlapping_objects(rng, count, kind):
    centers = rng.uniform(0, 40, (count, 2))
    shapes = shapely.points(centers)
    if kind != "points":
        shapes = shapely.buffer(shapes, rng.uniform(6, 12, count), quad_segs=2)
    columns = {
        "image_path": rng.choice(["a", "b"], count),
        "label": rng.choice(["x", "y"], count),
        "score": rng.integers(1, 12, count) / 12,
    }
    return gpd.GeoDataFrame(
        columns, geometry=shapely.envelope(shapes) if kind == "boxes" else shapes
    )


def count_maximum_matches(predictions, truth):
    """Return the maximum number of matches, from all pairs and an assignment solver."""
    predicted, labeled = predictions.geometry.to_numpy()[:, None], truth.geometry.to_numpy()
    if truth.area.any():
        is_candidate = shapely.area(predicted & labeled) / shapely.area(predicted | labeled) > 0.4
    else:
        is_candidate = shapely.distance(predicted, labeled) <= 6
    is_candidate &= predictions["image_path"].to_numpy()[:, None] == truth["image_path"].to_numpy()
    return is_candidate[linear_sum_assignment(is_candidate, maximize=True)].sum()


@pytest.mark.parametrize("kind", ["boxes", "points", "polygons"])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_brute_force_reference(kind, seed):
    rng = np.random.default_rng(seed)
    predictions, truth = (
        generate_overlapping_objects(rng, 40, kind),
        generate_overlapping_objects(rng, 30, kind),
    )
    settings = {"distance": 6} if kind == "points" else {}
    evaluation = deepscan.evaluate(predictions, truth, **settings)
    thresholds = sorted(set(predictions["score"]), reverse=True)
    prediction_counts = np.array(
        [(predictions["score"] >= threshold).sum() for threshold in thresholds]
    )
    tp = np.array(
        [
            count_maximum_matches(predictions[predictions["score"] >= threshold], truth)
            for threshold in thresholds
        ]
    )
    assert get_counts(evaluation) == (tp[-1], 40 - tp[-1], 30 - tp[-1])
    precisions = [
        max((tp / prediction_counts)[tp >= match_count]) for match_count in range(1, tp[-1] + 1)
    ]
    assert evaluation.average_precision == pytest.approx(sum(precisions) / 30)
    assert evaluation.best_f1 == pytest.approx(max(2 * tp / (prediction_counts + 30)))
    assert (
        deepscan.evaluate(
            predictions, truth, score_thresh=evaluation.best_score_thresh, **settings
        ).f1
        == evaluation.best_f1
    )
    for table, column in ((evaluation.per_class, "label"), (evaluation.per_image, "image_path")):
        for name, matches in table["tp"].items():
            assert matches == count_maximum_matches(
                predictions[predictions[column] == name], truth[truth[column] == name]
            )
    assert (
        evaluation.predictions["truth_index"].nunique()
        == evaluation.truth["matched"].sum()
        == evaluation.tp
    )


def create_point_table(rows, image="a.tif"):
    return pd.DataFrame(rows, columns=["x", "y"]).assign(image_path=image)


def test_random_points_score_far_below_true_centers(tmp_path):
    raster = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([], 400, 400))
    corners = np.mgrid[:400:50, :400:50].reshape(2, -1).T
    crowns = create_box_table(np.hstack([corners, corners + 42]), raster)
    random_points = create_point_table(np.random.default_rng(0).uniform(0, 400, (64, 2)), raster)
    assert deepscan.evaluate(create_point_table(corners + 21, raster), crowns).f1 == 1
    assert (
        deepscan.evaluate(random_points, crowns).f1
        == deepscan.evaluate(crowns, random_points).f1
        < 0.6
    )
    assert deepscan.evaluate(random_points, crowns, compare="points").f1 < 0.4
    assert deepscan.evaluate(random_points, crowns, distance=6).f1 > 0.8


def test_report_says_when_best_threshold_is_lowest_score():
    predictions = create_box_table(create_box_row(4), score=[0.9, 0.7, 0.48, 0.2])
    truncated = deepscan.evaluate(predictions[:3], create_box_table(create_box_row(5)))
    assert truncated.is_curve_truncated and "lower thresholds were not seen" in repr(truncated)
    complete = deepscan.evaluate(predictions, create_box_table(create_box_row(3)))
    assert not complete.is_curve_truncated and "not seen" not in repr(complete)


def test_point_matches_one_containing_box():
    nested = create_box_table([(0, 0, 100, 100), (40, 40, 60, 60), (200, 0, 204, 4)])
    evaluation = deepscan.evaluate(
        create_point_table([(50, 50), (100, 3), (99, 99), (205, 2)]), nested
    )
    assert (get_counts(evaluation), evaluation.rule) == ((2, 2, 1), "points inside boxes")
    assert deepscan.evaluate(create_point_table([(205, 2)]), nested, distance=4).tp == 1
    assert (
        deepscan.evaluate(create_point_table([(53, 54)]), nested[:1]).predictions["distance"][0]
        == 5
    )


def test_point_matches_polygon_by_outline_unless_compare_is_boxes():
    corner = gpd.GeoDataFrame(geometry=[shapely.Polygon([(0, 0), (90, 0), (0, 90)])])
    assert [
        deepscan.evaluate(create_point_table([(offset, offset)]), corner).tp for offset in (40, 50)
    ] == [1, 0]
    assert deepscan.evaluate(create_point_table([(50, 50)]), corner, compare="boxes").tp == 1
