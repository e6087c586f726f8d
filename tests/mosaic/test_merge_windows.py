import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from pandas.testing import assert_frame_equal

import deepscan
from tests.scenes import BOX_COLUMNS, assert_boxes, generate_boxes

TWO_WINDOWS = [(0, 0, 400, 400), (380, 0, 780, 400)]


def test_extra_columns_come_from_best_detection():
    detections = pd.DataFrame(
        [(395, 10, 400, 70, 0.9, 0, "truncated"), (395, 10, 455, 70, 0.5, 1, "complete")],
        columns=[*BOX_COLUMNS, "score", "window", "note"],
    )
    merged = deepscan.merge_windows(detections, TWO_WINDOWS)
    assert merged.to_numpy().tolist() == [[395, 10, 455, 70, 0.5, 1, "complete"]]


def test_points_and_polygons_are_merged():
    points = pd.DataFrame({"x": [385, 387], "y": [50, 51], "score": 0.5, "window": [0, 1]})
    assert deepscan.merge_windows(points, TWO_WINDOWS)[["x", "y"]].to_numpy().tolist() == [
        [385, 50]
    ]
    disc = shapely.Point(390, 100).buffer(40)
    fragments = shapely.intersection(disc, shapely.box(*np.transpose(TWO_WINDOWS)))
    merged = deepscan.merge_windows(
        gpd.GeoDataFrame({"score": 1, "window": [0, 1]}, geometry=fragments), TWO_WINDOWS
    )
    assert list(merged.area) == [pytest.approx(disc.area)]


@pytest.mark.parametrize("seed", range(4))
def test_result_is_independent_of_row_and_window_order(seed):
    rng = np.random.default_rng(seed)
    boxes = np.array(generate_boxes(seed, 500, sides=(8, 150)))
    starts = np.arange(0, 1160, 40)
    windows = rng.permutation([(x, y, x + 80, y + 80) for x in starts for y in starts])
    minima = np.maximum(boxes[:, None, :2], windows[:, :2])
    maxima = np.minimum(boxes[:, None, 2:], windows[:, 2:])
    is_visible = (maxima > minima).all(axis=2)
    detections = pd.DataFrame(
        np.hstack([minima[is_visible], maxima[is_visible]]), columns=BOX_COLUMNS
    )
    detections = detections.assign(
        window=is_visible.nonzero()[1], score=rng.random(len(detections))
    )
    assert_boxes(
        deepscan.merge_windows(detections.sample(frac=1, random_state=seed), windows), boxes, 0
    )


def test_empty_table_is_returned_and_invalid_table_is_rejected():
    empty = pd.DataFrame(columns=[*BOX_COLUMNS, "score", "window"])
    assert list(deepscan.merge_windows(empty, TWO_WINDOWS)) == list(empty)
    with pytest.raises(deepscan.DeepscanError, match="window"):
        deepscan.merge_windows(empty.drop(columns="window"), TWO_WINDOWS)
    with pytest.raises(deepscan.DeepscanError, match="from 0 to 1"):
        deepscan.merge_windows(
            pd.DataFrame([[0, 0, 5, 5, 1, 2]], columns=empty.columns), TWO_WINDOWS
        )


@pytest.mark.parametrize("seed", range(30))
def test_merge_keeps_either_parent_or_all_parts(seed):
    rng = np.random.default_rng(seed)
    left, part_count = rng.uniform(382.5, 385), int(rng.integers(2, 6))
    axis = 1 - seed % 2
    parent = np.array([left, 100, left + 12, 130])
    edges = np.linspace(parent[axis], parent[axis + 2], part_count + 1)
    parts = np.tile(parent, (part_count, 1))
    parts[:, axis], parts[:, axis + 2] = edges[:-1], edges[1:]
    parent_window = int(rng.integers(2))
    windows = [parent_window] + [1 - parent_window] * part_count
    detections = pd.DataFrame([parent, *parts], columns=BOX_COLUMNS)
    detections = detections.assign(score=rng.random(part_count + 1), window=windows)
    merged = deepscan.merge_windows(detections, TWO_WINDOWS)
    assert len(merged) in (1, part_count)
    assert shapely.area(shapely.box(*merged[BOX_COLUMNS].to_numpy().T)).sum() == pytest.approx(360)


def generate_overlapping_detections(count):
    """Return 8 px boxes that all overlap at one location, alternating between the two windows."""
    rng = np.random.default_rng(0)
    centers = rng.uniform(388, 392, (count, 2))
    detections = pd.DataFrame(np.c_[centers - 4, centers + 4], columns=BOX_COLUMNS)
    return detections.assign(score=rng.random(count), window=np.arange(count) % 2)


def test_overlap_count_above_limit_is_rejected():
    with pytest.raises(deepscan.DeepscanError, match="limit of 2,500"):
        deepscan.merge_windows(generate_overlapping_detections(50_000), TWO_WINDOWS)


def test_overlapping_duplicates_below_limit_merge_pairwise():
    detections = generate_overlapping_detections(1000)
    # Rows 2k and 2k + 1 become the same box in the two windows, with different scores.
    detections[BOX_COLUMNS] = detections[BOX_COLUMNS].to_numpy()[::2].repeat(2, axis=0)
    # The count alone would not show a merge, since one copy of an unmatched box is dropped too.
    expected = detections.loc[detections["score"].groupby(detections.index // 2).idxmax()]
    merged = deepscan.merge_windows(detections, TWO_WINDOWS)
    assert len(merged) == 500
    assert_frame_equal(merged, expected.reset_index(drop=True))
