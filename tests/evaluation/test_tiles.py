"""A joined prediction against labels that were drawn tile by tile."""

import numpy as np
import pandas as pd
import pytest
import shapely

import deepscan
from deepscan.evaluation.tiles import FRAGMENT_COLUMNS
from tests import scenes
from tests.detectors import BlobDetector
from tests.evaluation.helpers import create_box_table, get_counts

#: Inside a tile, in halves, with a sliver, on four tiles, and beside an edge.
SQUARES = [(10, 10, 30, 30), (85, 40, 113, 60), (20, 70, 50, 101), (90, 88, 120, 115)]
SQUARES += [(100, 150, 120, 170)]


def predict(tiles, kind="boxes", **options):
    return deepscan.predict_tile(tiles, model=BlobDetector(kind), progress=False, **options)


def write_labeled_tiles(directory, mosaic):
    """Split `mosaic` into four tiles. Return their paths and the per-tile boxes."""
    tiles = [
        scenes.write_raster(
            directory / f"{x}-{y}.tif",
            mosaic[:, y : y + 100, x : x + 100],
            scenes.shift_transform(x, y),
        )
        for x in (0, 100)
        for y in (0, 100)
    ]
    return tiles, pd.DataFrame(predict(tiles, join_tiles=False))[
        ["image_path", *scenes.BOX_COLUMNS]
    ]


@pytest.mark.parametrize("kind", ["boxes", "masks"])
def test_joined_prediction_scores_like_per_tile_prediction(tmp_path, kind):
    tiles, truth = write_labeled_tiles(tmp_path, scenes.draw_boxes(SQUARES, 200, 200))
    joined = predict(tiles, kind)
    assert (len(joined), len(truth)) == (5, 10)
    evaluation = deepscan.evaluate(joined, truth)
    per_tile_evaluation = deepscan.evaluate(predict(tiles, kind, join_tiles=False), truth)
    assert (get_counts(evaluation), evaluation.average_precision) == ((10, 0, 0), 1)
    assert evaluation.per_image.equals(per_tile_evaluation.per_image)
    assert not {*evaluation.predictions, *evaluation.truth} & set(FRAGMENT_COLUMNS)


def test_joined_points_match_merged_label_fragments(tmp_path):
    tiles, truth = write_labeled_tiles(tmp_path, scenes.draw_boxes(SQUARES, 200, 200))
    points = predict(tiles, "points")
    evaluation = deepscan.evaluate(points, truth)
    assert get_counts(evaluation) == (5, 0, 0) and len(evaluation.per_image) == 4
    assert evaluation.predictions[["x", "y"]].equals(points[["x", "y"]])
    assert get_counts(deepscan.evaluate(points[1:], truth)) == (4, 0, 1)
    per_tile_points = predict(tiles, "points", join_tiles=False)
    assert get_counts(deepscan.evaluate(per_tile_points, truth)) == (10, 0, 0)


def test_sliver_does_not_take_shape_of_label_inside_it(tmp_path):
    tiles, _ = write_labeled_tiles(tmp_path, scenes.draw_boxes([], 200, 200))
    prediction = create_box_table([(10, 5, 104, 95)], tiles[0])
    predictions = pd.concat([prediction, create_box_table([(50, 50, 60, 60)], tiles[2])])
    truth = pd.concat(
        [create_box_table([(0, 0, 0, 0)], tiles[0]), create_box_table([(0, 20, 4, 24)], tiles[2])]
    )
    assert get_counts(deepscan.evaluate(predictions, truth)) == (0, 2, 1)


@pytest.mark.parametrize("kind", ["boxes", "points"])
@pytest.mark.parametrize("seed", range(3))
def test_perfect_detector_of_diagonal_objects_scores_one(tmp_path, kind, seed):
    rng, mosaic = np.random.default_rng(seed), scenes.draw_boxes([], 200, 200)
    y, x = np.mgrid[:200, :200] + 0.5
    for center in [(100, 20), (100, 60), (100, 100), (100, 150), (30, 100), (165, 100)]:
        ellipse = shapely.affinity.scale(shapely.Point(center).buffer(1), 16, 5)
        ellipse = shapely.affinity.rotate(ellipse, rng.choice([-45, 45]) + rng.uniform(-15, 15))
        offset = rng.uniform(-1, 1, 2) * np.where(np.equal(center, 100), 9, 0)
        mosaic[0, shapely.contains_xy(shapely.affinity.translate(ellipse, *offset), x, y)] = 240
    tiles, truth = write_labeled_tiles(tmp_path, mosaic)
    assert deepscan.evaluate(predict(tiles, kind), truth, 0.9).f1 == 1


@pytest.mark.parametrize("center", [(100, 50), (86, 50), (114, 50), (88, 88), (93, 110), (87, 99)])
def test_round_crown_on_tile_edge_or_corner_matches_its_fragments(tmp_path, center):
    mosaic = scenes.draw_boxes([], 200, 200)
    y, x = np.mgrid[:200, :200] + 0.5
    mosaic[0, np.hypot(x - center[0], y - center[1]) < 15] = 240
    tiles, truth = write_labeled_tiles(tmp_path, mosaic)
    joined = predict(tiles)
    assert deepscan.evaluate(joined, truth).f1 == 1
    for _, tile_truth in truth.groupby("image_path"):
        assert deepscan.evaluate(joined, tile_truth).f1 == 1


def test_false_and_missed_fragments_count_on_their_tiles(tmp_path):
    tiles, truth = write_labeled_tiles(tmp_path, scenes.draw_boxes(SQUARES[:2], 200, 200))
    joined = predict(tiles)
    partial_truth = pd.concat(
        [create_box_table([SQUARES[0]], tiles[0]), create_box_table([(0, 0, 0, 0)], tiles[2])]
    )
    assert deepscan.evaluate(joined, partial_truth).per_image["fp"].tolist() == [1, 1]
    assert get_counts(deepscan.evaluate(joined[joined["xmin"] < 20], truth)) == (1, 0, 2)


def test_single_labeled_tile_gets_fragment_of_neighboring_object(tmp_path):
    tiles, truth = write_labeled_tiles(tmp_path, scenes.draw_boxes(SQUARES[1:2], 200, 200))
    for tile in (tiles[0], tiles[2]):
        tile_truth = truth[truth["image_path"] == tile]
        assert get_counts(deepscan.evaluate(predict(tiles), tile_truth, 0.9)) == (1, 0, 0)


def test_whole_object_labels_leave_predictions_unsplit(tmp_path):
    tiles, _ = write_labeled_tiles(tmp_path, scenes.draw_boxes(SQUARES, 200, 200))
    joined = predict(tiles)
    for kind, columns in (("boxes", scenes.BOX_COLUMNS), ("points", ["x", "y"])):
        truth = pd.DataFrame(predict(tiles, kind))[["image_path", *columns]]
        assert get_counts(deepscan.evaluate(joined, truth, 0.9)) == (5, 0, 0)


def test_labels_without_image_path_are_rejected(tmp_path):
    tiles, truth = write_labeled_tiles(tmp_path, scenes.draw_boxes(SQUARES, 200, 200))
    with pytest.raises(deepscan.DeepscanError, match="labels name no image"):
        deepscan.evaluate(predict(tiles), truth.drop(columns="image_path"))
