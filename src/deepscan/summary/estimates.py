"""Adding totals and confidence intervals, estimated from checked plots, to a summary table."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd

from deepscan.annotations.annotation_set import UNKNOWN_LABEL
from deepscan.errors import InputError
from deepscan.geo.geometry import Array
from deepscan.io.columns import to_stripped_strings
from deepscan.results.georeferenced import GeoreferencedResult
from deepscan.sampling.edits import InvalidSampleError, list_classifier_columns
from deepscan.sampling.estimator import Estimate, PlotCounts, estimate_total
from deepscan.sampling.validation import CheckedSample, load_checked_sample, select_in_plots

logger = logging.getLogger(__name__)


def add_estimates(
    table: gpd.GeoDataFrame,
    result: GeoreferencedResult,
    check_paths: Sequence[Path],
    trained_on: Sequence[str],
    by: list[str],
    score_thresh: float,
) -> gpd.GeoDataFrame:
    """Return `table` with the estimated total of each class.

    A check file that is not a valid sample is skipped with a warning. If none is valid, the
    estimates are NaN. A class that occurs only in the checked plots gets a new row.

    Args:
        table: The summary of the whole survey, with one row per class.
        result: The result that `table` summarizes.
        check_paths: Corrected files from `sample`, each from a different draw.
        trained_on: The IDs of the plots that the model was trained on.
        by: The columns that define a class.
        score_thresh: The threshold with which `table` was counted.

    Raises:
        InputError: A file belongs to another result, repeats a draw, or lacks a column of `by`.
    """
    projection = result.select_projection()
    imaged_ha = table["imaged_ha"].iloc[0]
    read_configs = result.get_read_configs(list(result.raster_paths))
    detections = result.select_counted_detections(read_configs, projection, score_thresh)
    samples, rejection_reasons = [], []
    for path in check_paths:
        try:
            samples.append(
                load_checked_sample(path, result, detections, projection, imaged_ha, trained_on)
            )
        except InvalidSampleError as error:
            logger.warning("%s gives no estimate: %s", path, error)
            rejection_reasons.append(str(error).partition(". ")[0])
    if len({sample.records[0].draw_id for sample in samples}) < len(samples):
        raise InputError("Two check files hold the same draw. Pass one, or sample another seed.")
    if not samples:
        estimates = [Estimate(note=rejection_reasons[0])] * len(table)
        return _insert_estimate_columns(table, estimates, plot_count=0)

    polygons = np.concatenate([sample.polygons for sample in samples])
    true_objects = _concatenate_objects(samples, detections, by)
    detections = select_in_plots(detections, polygons)
    table = _add_undetected_classes(table, true_objects[by].drop_duplicates(), by)

    plot_count = len(polygons)
    probabilities, draw_weights, min_probabilities, strata = _compute_design_arrays(samples)
    sample_warning = next((sample.warning for sample in samples if sample.warning), "")

    def estimate_class(detection_count: int, class_values: dict[str, object]) -> Estimate:
        plots = PlotCounts(
            detected_counts=_count_by_plot(detections, class_values, plot_count),
            true_counts=_count_by_plot(true_objects, class_values, plot_count),
            inclusion_probabilities=probabilities,
            draw_weights=draw_weights,
            min_inclusion_probabilities=min_probabilities,
            strata=strata,
        )
        estimate = estimate_total(detection_count, plots)
        class_name = " ".join(map(str, class_values.values())) or "All classes"
        _log_estimate(class_name, detection_count, estimate)
        return estimate._replace(note=estimate.note or sample_warning)

    estimates = [estimate_class(row["count"], dict(row[by])) for _, row in table.iterrows()]
    if len(table) > 1:
        estimate_class(table["count"].sum(), {})  # The total of all classes is only logged.
    return _insert_estimate_columns(table, estimates, plot_count)


def _concatenate_objects(
    samples: Sequence[CheckedSample], detections: pd.DataFrame, by: list[str]
) -> pd.DataFrame:
    """Concatenate the corrected objects, with `_plot_index` running across all the samples."""
    frames, offset = [], 0
    for sample in samples:
        frames.append(sample.objects.assign(_plot_index=sample.objects["_plot_index"] + offset))
        offset += len(sample.records)
    objects = _resolve_class_columns(pd.concat(frames, ignore_index=True), detections)
    for name in by:
        if name not in objects:
            raise InputError(f"The checked objects have no column {name}. Set by=label.")
        objects[name] = to_stripped_strings(objects[name]).replace("", UNKNOWN_LABEL)
    return objects


def _resolve_class_columns(objects: pd.DataFrame, detections: pd.DataFrame) -> pd.DataFrame:
    """Move each correction of a crop classifier's class from `label` to that classifier's column.

    Args:
        objects: The corrected objects, with `_detected_label`.
        detections: All detections, which define the classes of the detector and the classifiers.
    """
    labels, detected_labels = objects["label"], objects["_detected_label"]
    detector_classes = detections["label"].unique()
    is_foreign = ~labels.isin([*detector_classes, UNKNOWN_LABEL])
    is_edited = is_foreign | ((detected_labels != "") & (labels != detected_labels))
    columns = list_classifier_columns(detections)
    for name in columns:
        values = (
            to_stripped_strings(objects[name]) if name in objects else pd.Series("", labels.index)
        )
        is_class = labels.isin([*to_stripped_strings(detections[name]).unique(), *values.unique()])
        # With one classifier, a class that neither model has detected is a correction of its class.
        is_moved = (is_class & (is_edited | (values == ""))) | (is_foreign & (len(columns) == 1))
        if is_moved.any():
            objects[name] = values.mask(is_moved, labels)
        default_label = detector_classes[0] if len(detector_classes) == 1 else UNKNOWN_LABEL
        original_labels = detected_labels.replace("", default_label)
        objects["label"] = objects["label"].mask(is_class & is_foreign, original_labels)
    return objects


def _compute_design_arrays(samples: Sequence[CheckedSample]) -> Array:
    """Return the last four fields of `PlotCounts`, as an array of shape (4, number of plots)."""
    total_count = sum(len(sample.records) for sample in samples)
    rows = []
    for sample in samples:
        checked_counts = Counter(record.stratum for record in sample.records)
        draw_weight = len(sample.records) / total_count
        for record in sample.records:
            # Unchecked plots reduce the probabilities of their stratum in proportion.
            checked_fraction = checked_counts[record.stratum] / record.stratum_size
            probability = record.inclusion_probability * checked_fraction
            min_probability = record.min_inclusion_probability * checked_fraction
            rows.append((probability, draw_weight, min_probability, record.stratum))
    return np.transpose(rows)


def _count_by_plot(
    objects: pd.DataFrame, class_values: dict[str, object], plot_count: int
) -> Array:
    plot_indices = objects["_plot_index"][_match_class(objects, class_values)]
    return np.bincount(plot_indices, minlength=plot_count)


def _match_class(rows: pd.DataFrame, class_values: dict[str, object]) -> Array:
    """Return a mask of the rows that equal `class_values` in every column, compared as text."""
    is_match = np.ones(len(rows), bool)
    for name, value in class_values.items():
        expected = to_stripped_strings(pd.Series([value]))[0]
        is_match &= (to_stripped_strings(rows[name]) == expected).to_numpy()
    return is_match


def _add_undetected_classes(
    table: gpd.GeoDataFrame, true_classes: pd.DataFrame, by: list[str]
) -> gpd.GeoDataFrame:
    """Append a row with a count of 0 for each of `true_classes` that the model never detected."""
    empty_statistics = dict.fromkeys(table.filter(regex="^(mean|median)_"), np.nan)
    empty_statistics |= {"count": 0, "count_per_ha": 0.0, "total_area_m2": 0.0}
    new_rows = [
        table[:1].assign(**dict(class_values), **empty_statistics)
        for _, class_values in true_classes.iterrows()
        if not _match_class(table, dict(class_values)).any()
    ]
    # A result with no detections has one row with a blank class, which the new rows replace.
    if new_rows and not table["count"].any() and (table[by] == "").all(axis=None):
        return pd.concat(new_rows, ignore_index=True)
    return pd.concat([table, *new_rows], ignore_index=True)


def _insert_estimate_columns(
    table: gpd.GeoDataFrame, estimates: Sequence[Estimate], plot_count: int
) -> gpd.GeoDataFrame:
    """Insert one estimate per row of `table`, in columns that follow `count_per_ha`."""
    values = pd.DataFrame(estimates, index=table.index)
    columns = {
        "estimate": values["total"],
        "estimate_low": values["low"],
        "estimate_high": values["high"],
        "estimate_per_ha": values["total"] / table["imaged_ha"],
        "estimate_per_ha_low": values["low"] / table["imaged_ha"],
        "estimate_per_ha_high": values["high"] / table["imaged_ha"],
        "plots_checked": plot_count,
        "plots_to_halve": values["plots_to_halve"].astype("Int64"),
        "estimate_note": values["note"],
    }
    position = table.columns.get_loc("count_per_ha") + 1
    return table.assign(**columns)[[*table.columns[:position], *columns, *table.columns[position:]]]


def _log_estimate(class_name: str, detection_count: int, estimate: Estimate) -> None:
    if np.isnan(estimate.low):
        logger.warning(
            "%s: no interval (%s). Sample more plots with another seed, and pass both files.",
            class_name,
            estimate.note,
        )
        return
    logger.info(
        "%s: %d detected, %.0f estimated (95%% interval %.0f to %.0f). "
        "About %d more plots would halve the interval.",
        class_name,
        detection_count,
        estimate.total,
        estimate.low,
        estimate.high,
        estimate.plots_to_halve,
    )
    if estimate.note:
        logger.warning("%s: %s. Look over the imagery for one.", class_name, estimate.note)
