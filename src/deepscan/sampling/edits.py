"""Comparison of a check file's objects with the detections, to decide which plots were checked."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree
from scipy.special import lambertw

from deepscan.annotations.check_file import CLASSIFIER_COLUMN_PATTERN, PlotRecord
from deepscan.geo.geometry import Array
from deepscan.io.columns import to_stripped_strings
from deepscan.results.projection import compute_count_points

#: The distance by which saving a file in another program may move a vertex.
ROUNDING_TOLERANCE_M = 0.02
#: A shape whose bounds moved by less than this fraction of its size is unchanged.
_SHAPE_TOLERANCE = 0.1
#: A pattern of edits with a lower probability than this is not taken for a complete check.
_SIGNIFICANCE_LEVEL = 0.01
#: Errors cluster, so any plot may be wholly right or wholly wrong with this probability.
_MIN_PLOT_PROBABILITY = 0.05
_STATUS_REMEDY = "Set the status of each plot that you checked to reviewed, and save the layer."


class InvalidSampleError(Exception):
    """A check file supports no estimate. The first sentence gives the cause, the rest a remedy."""


class PlotEdits(NamedTuple):
    """How the objects and the result differ from the draw. Each array has one value per plot.

    Attributes:
        object_counts: The number of objects in the check file.
        detection_counts: The number of detections in the result.
        edit_counts: The number of objects that were added, deleted, reshaped or reclassified. It
            is a lower bound where `is_result_changed`.
        is_result_changed: Whether the detections differ from those that `sample` wrote.
        matches_result: Whether the objects equal the detections.
    """

    object_counts: Array
    detection_counts: Array
    edit_counts: Array
    is_result_changed: Array
    matches_result: Array


def compute_object_checksums(
    polygons: Array, objects: gpd.GeoDataFrame, *, include_classifiers: bool
) -> Array:
    """Return a checksum of each plot's objects, which changes with their bounds, classes or number.

    It is independent of row order, and continuous in the coordinates, so that a comparison can
    tolerate rounding. Check files store it, so the formula must not change.

    Args:
        polygons: The plots, in a metric CRS.
        objects: The objects in that CRS, with `label`, and `_plot_index` into `polygons`.
        include_classifiers: Whether a class includes the crop classifiers' labels. It does not in
            a check file without a version.
    """
    plot_indices = objects["_plot_index"].to_numpy()
    plot_origins = np.tile(shapely.bounds(polygons)[plot_indices, :2], 2)
    relative_bounds = shapely.bounds(objects.geometry.to_numpy()) - plot_origins
    position_terms = relative_bounds @ np.sqrt([2, 3, 5, 7]) + 100
    classes = _join_classes(objects, list_classifier_columns(objects) * include_classifiers)
    class_factors = [1 + zlib.crc32(name.encode()) / 2**32 for name in classes]
    return np.bincount(plot_indices, position_terms * class_factors, len(polygons))


def list_classifier_columns(frame: pd.DataFrame) -> list[str]:
    """Return the sorted names of the columns that hold a crop classifier's labels."""
    return sorted(frame.filter(regex=CLASSIFIER_COLUMN_PATTERN))


def _join_classes(frame: pd.DataFrame, classifier_columns: Sequence[str]) -> Array:
    classes = frame["label"].astype("str")
    for name in classifier_columns:
        classes = classes + "/" + to_stripped_strings(frame[name])
    return classes.to_numpy()


def match_detections(
    objects: gpd.GeoDataFrame, detections: gpd.GeoDataFrame
) -> tuple[Array, Array]:
    """Find the detection that each object is an unchanged copy of, ignoring classes.

    Returns:
        The row in `detections` of each object, or -1, and the (x, y) offset in meters that the
        objects have in common. Moving a whole layer is not an edit of its objects.
    """
    if objects.empty or detections.empty:
        return np.full(len(objects), -1), np.zeros(2)
    bounds, detection_bounds = objects.bounds.to_numpy(), detections.bounds.to_numpy()
    tree = KDTree(detection_bounds)
    offset = np.median((bounds - detection_bounds[tree.query(bounds)[1]]).reshape(-1, 2), axis=0)
    distances, rows = tree.query(bounds - np.tile(offset, 2), p=np.inf)
    sizes = (bounds[:, 2:] - bounds[:, :2]).max(axis=1)
    tolerances = np.maximum(sizes * _SHAPE_TOLERANCE, ROUNDING_TOLERANCE_M)
    return np.where(distances <= tolerances, rows, -1), offset


def compare_plots(
    records: Sequence[PlotRecord],
    polygons: Array,
    objects: gpd.GeoDataFrame,
    detections: gpd.GeoDataFrame,
) -> PlotEdits:
    """Compare the objects of each plot with its record and with the result.

    Args:
        records: The record of each plot.
        polygons: The plots, in the CRS of the records.
        objects: The check file's objects in that CRS, with `_plot_index` into `polygons`.
        detections: The result's detections in the plots, likewise.
    """

    def count_rows(frame: pd.DataFrame) -> Array:
        return np.bincount(frame["_plot_index"], minlength=len(records))

    def matches_record(frame: gpd.GeoDataFrame) -> Array:
        has_version = records[0].version > 0
        checksums = compute_object_checksums(polygons, frame, include_classifiers=has_version)
        errors = abs(checksums - [record.object_checksum for record in records])
        # A shift of 1 m changes the checksum by about 10 for each object.
        return errors <= 10 * ROUNDING_TOLERANCE_M * drawn_counts

    drawn_counts = np.array([record.detection_count for record in records])
    rows, offset = match_detections(objects, detections)
    columns = [name for name in list_classifier_columns(detections) if name in objects]
    detected_classes = np.append(_join_classes(detections, columns), "")  # Row -1 selects "".
    is_unchanged = _join_classes(objects, columns) == detected_classes[rows]
    is_deleted = ~np.isin(np.arange(len(detections)), rows)
    shifted_points = compute_count_points(detections.translate(*offset).to_numpy())
    is_deleted &= shapely.intersects(shapely.union_all(polygons), shifted_points)
    # A reshaped object is both changed and deleted, and is one edit.
    difference_counts = np.maximum(
        count_rows(objects[~is_unchanged]), count_rows(detections[is_deleted])
    )

    object_counts, is_result_changed = count_rows(objects), ~matches_record(detections)
    min_edit_counts = np.maximum(abs(object_counts - drawn_counts), ~matches_record(objects))
    return PlotEdits(
        object_counts,
        detection_counts=count_rows(detections),
        edit_counts=np.where(is_result_changed, min_edit_counts, difference_counts),
        is_result_changed=is_result_changed,
        matches_result=difference_counts == 0,
    )


def check_duplicates(objects: gpd.GeoDataFrame) -> None:
    """Reject objects of which more than 2%, and at least 3, repeat another object's bounds."""
    pairs = KDTree(objects.bounds.to_numpy()).query_pairs(ROUNDING_TOLERANCE_M, p=np.inf)
    duplicate_count = len({second for _, second in pairs})
    if duplicate_count >= max(3, 0.02 * len(objects)):
        raise InvalidSampleError(
            f"{duplicate_count} of its {len(objects)} objects are duplicates. "
            "Undo the paste, or delete the duplicate geometries."
        )


def check_result_unedited(
    records: Sequence[PlotRecord], edits: PlotEdits, survey_detection_count: int
) -> None:
    """Reject a result that was corrected in the plots, so that they understate its errors.

    Args:
        records: The record of each plot.
        edits: Their comparison with the result.
        survey_detection_count: The number of detections in the whole result.
    """
    is_edited = edits.edit_counts > 0
    has_all_edits = is_edited.any() and edits.matches_result[is_edited].all()

    # Another model or threshold also changes the number of detections outside the plots.
    drawn_counts = np.array([record.detection_count for record in records])
    outside_count = survey_detection_count - edits.detection_counts.sum()
    drawn_outside_count = records[0].survey_detection_count - drawn_counts.sum()
    error_count = abs(edits.object_counts - edits.detection_counts).sum()
    drawn_error_count = abs(edits.object_counts - drawn_counts).sum()
    has_some_edits = outside_count == drawn_outside_count > 0 and error_count < drawn_error_count
    if has_all_edits or has_some_edits:
        raise InvalidSampleError(
            "the result was corrected in these plots too. They no longer show how often it is "
            "wrong elsewhere. Summarize the result as it was predicted."
        )


def infer_checked_plots(records: Sequence[PlotRecord], edits: PlotEdits) -> tuple[int, str]:
    """Decide from the edits which plots were checked, in a file with no `reviewed` plot.

    Args:
        records: The record of each plot, in the order of the plots' numbers.
        edits: Their comparison with the result.

    Returns:
        The number of leading plots that were checked, and a caveat or `""`.

    Raises:
        InvalidSampleError: The edits are implausible for a complete check of those plots.
    """
    is_edited = edits.edit_counts > 0
    if not is_edited.any():
        raise InvalidSampleError(
            f"nothing in the plots was edited. Correct the layer objects. {_STATUS_REMEDY}"
        )
    checked_count = _count_reached_plots(is_edited, np.array([r.stratum for r in records]))
    drawn_counts = np.array([record.detection_count for record in records])
    # A plot without detections is usually right as it is, so it is no evidence either way.
    indices = np.flatnonzero(drawn_counts[:checked_count])
    counts, object_counts = drawn_counts[indices], edits.object_counts[indices]
    edit_counts = edits.edit_counts[indices]

    retention_rate = min(object_counts.sum() / max(counts.sum(), 1), 1)
    if _has_excess_zeros(object_counts, retention_rate * counts):
        raise InvalidSampleError(
            f"{np.sum(object_counts == 0)} plots with detections have no object left, so the layer "
            f"objects may not cover them. {_STATUS_REMEDY}"
        )
    description = f"{np.sum(~is_edited[:checked_count])} of {checked_count} plots have no edit"
    if _has_excess_zeros(edit_counts, _estimate_edit_rate(edit_counts, counts) * counts):
        raise InvalidSampleError(f"{description}, although the others have many. {_STATUS_REMEDY}")

    if checked_count < len(records):
        return checked_count, f"the last {len(records) - checked_count} plots were not checked"
    if counts[edit_counts == 0].sum() >= max(counts.sum() / 2, 20):
        return checked_count, f"{description}, and are taken as right"
    return checked_count, ""


def _count_reached_plots(is_edited: Array, strata: Array) -> int:
    """Return the number of plots, less a trailing run of unedited ones that is too long for chance.

    The plots of a stratum are in random order, so in a complete check the edited ones are too.
    """
    is_edited_in_stratum = is_edited[strata == strata[-1]]
    plot_count, edited_count = len(is_edited_in_stratum), is_edited_in_stratum.sum()
    run_length = int(np.argmax(is_edited_in_stratum[::-1]))
    probability = np.prod(1 - run_length / (plot_count - np.arange(edited_count)))
    return len(is_edited) - (run_length if probability < _SIGNIFICANCE_LEVEL else 0)


def _estimate_edit_rate(edit_counts: Array, detection_counts: Array) -> float:
    """Estimate the edits per detection from the edited plots alone, which were surely checked."""
    is_edited = edit_counts > 0
    if not (edit_counts > 1).any():
        return 0
    # The cap keeps one plot with a cluster of errors from setting the rate.
    mean = edit_counts[is_edited].clip(max=2 * np.median(edit_counts[is_edited])).mean()
    poisson_mean = mean + lambertw(-mean * np.exp(-mean)).real  # Undo the truncation at zero.
    return float(poisson_mean / detection_counts[is_edited].mean())


def _has_excess_zeros(counts: Array, expected_counts: Array) -> bool:
    """Return whether too many `counts` are 0 for Poisson variables with the given means."""
    distribution = np.ones(1)
    for probability in np.maximum(np.exp(-expected_counts), _MIN_PLOT_PROBABILITY):
        distribution = np.convolve(distribution, [1 - probability, probability])
    return bool(distribution[np.sum(counts == 0) :].sum() < _SIGNIFICANCE_LEVEL)
