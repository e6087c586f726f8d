"""Computation of the metrics of an `Evaluation` from candidate pairs."""

from dataclasses import replace

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.evaluation.alignment import AlignedData
from deepscan.evaluation.extent import restrict_to_plots
from deepscan.evaluation.intervals import (
    count_by_block,
    estimate_count_bias,
    estimate_f1,
    has_too_few_labels,
)
from deepscan.evaluation.matching import CandidatePairs, match_pairs
from deepscan.evaluation.report import Evaluation, is_size_mismatch
from deepscan.evaluation.tiles import FRAGMENT_COLUMNS, OPTIONAL_COLUMN
from deepscan.geo.geometry import Array
from deepscan.io.columns import to_stripped_strings

#: A wider interval of F1 spans both good and poor models.
_MAX_F1_INTERVAL_WIDTH = 0.3
#: The size ratio needs this many labels and this many predictions.
_MIN_SIZE_SAMPLE_COUNT = 5
#: F1 is noisy, so a maximum this close to the lowest score is not known to be a peak.
_LOWEST_SCORE_MARGIN = 0.02


def compute_metrics(
    aligned: AlignedData, pairs: CandidatePairs, rule: str, value_column: str
) -> Evaluation:
    """Match predictions with labels one to one, and compute all metrics.

    Args:
        aligned: The predictions and labels.
        pairs: Their candidate pairs.
        rule: The matching rule as text, for the report.
        value_column: The name of the column for `pairs.values`: "iou" or "distance".
    """
    predictions, pairs = _drop_unmatched_optional(aligned.predictions, pairs)
    truth = aligned.truth.drop(columns=FRAGMENT_COLUMNS, errors="ignore")
    aligned = replace(aligned, predictions=predictions, truth=truth)
    aligned, pairs = restrict_to_plots(aligned, pairs, _get_scores(predictions))
    predictions, truth = aligned.predictions, aligned.truth

    scores = _get_scores(predictions)
    pair_rows = match_pairs(pairs, scores)
    is_matched = pair_rows >= 0
    matched_truth_rows = pairs.truth_rows[pair_rows[is_matched]]
    is_truth_matched = np.bincount(matched_truth_rows, minlength=len(truth)) > 0
    truth_index = pd.array(np.full(len(predictions), None), "Int64")
    truth_index[is_matched] = matched_truth_rows
    pair_values = np.append(pairs.values, np.nan)[pair_rows]  # Row -1 selects NaN.

    tp = len(matched_truth_rows)
    fp, fn = len(predictions) - tp, len(truth) - tp
    pooled = _compute_ratios(tp, fp, fn)
    per_image = _compute_image_metrics(aligned, is_matched, matched_truth_rows)
    image_means = per_image[["precision", "recall", "f1"]].mean()
    per_class, label_accuracy = _compute_class_metrics(aligned, pairs, pair_rows)

    curve = _compute_curve(scores, is_matched, len(truth))
    if _has_scores(predictions):
        average_precision = _compute_average_precision(curve, len(truth))
    else:
        curve, average_precision = curve[:0], np.nan
    best_score_thresh, best_f1 = _find_best_threshold(curve, len(truth))

    label_size = _compute_median_size(truth)
    blocks = count_by_block(_locate_outcomes(aligned, is_matched, is_truth_matched), label_size)
    f1, count_bias = estimate_f1(blocks), estimate_count_bias(blocks)
    size_ratio = _compute_size_ratio(aligned, label_size)
    return Evaluation(
        rule=rule,
        tp=tp,
        fp=fp,
        fn=fn,
        precision=float(pooled["precision"]),
        recall=float(pooled["recall"]),
        f1=f1.value,
        f1_low=f1.low,
        f1_high=f1.high,
        count_bias=count_bias.value,
        count_bias_low=count_bias.low,
        count_bias_high=count_bias.high,
        too_few_labels=has_too_few_labels(blocks) or f1.high - f1.low > _MAX_F1_INTERVAL_WIDTH,
        size_ratio=size_ratio,
        suggested_gsd=_compute_suggested_gsd(aligned, size_ratio),
        plots=len({plot.id for plot in aligned.plots}),
        mean_image_precision=float(image_means["precision"]),
        mean_image_recall=float(image_means["recall"]),
        mean_image_f1=float(image_means["f1"]),
        average_precision=average_precision,
        best_score_thresh=best_score_thresh,
        best_f1=best_f1,
        is_curve_truncated=bool(best_score_thresh < curve["score"].min() + _LOWEST_SCORE_MARGIN),
        label_accuracy=label_accuracy,
        prediction_column=aligned.prediction_column,
        unlabelled_images=aligned.unlabeled_images,
        unpredicted_images=aligned.unpredicted_images,
        per_image=per_image,
        per_class=per_class,
        blocks=blocks,
        curve=curve,
        predictions=predictions.assign(
            matched=is_matched, truth_index=truth_index, **{value_column: pair_values}
        ),
        truth=truth.reset_index(drop=True).assign(matched=is_truth_matched),
        rasters=aligned.resolver,
    )


def _drop_unmatched_optional(
    predictions: gpd.GeoDataFrame, pairs: CandidatePairs
) -> tuple[gpd.GeoDataFrame, CandidatePairs]:
    """Drop the optional tile fragments that match no label, and reindex `pairs`."""
    if OPTIONAL_COLUMN not in predictions:
        return predictions, pairs
    is_optional = predictions[OPTIONAL_COLUMN].to_numpy()
    # They are matched last, so that they never turn a required prediction into a false positive.
    scores = _get_scores(predictions)
    penalty = 2 * abs(scores).max(initial=0) + 1
    priorities = np.where(is_optional, scores - penalty, scores)
    keep = ~is_optional | (match_pairs(pairs, priorities) >= 0)
    pairs = pairs.select(keep[pairs.prediction_rows])
    pairs = pairs._replace(prediction_rows=keep.cumsum()[pairs.prediction_rows] - 1)
    return predictions[keep].drop(columns=FRAGMENT_COLUMNS), pairs


def _has_scores(predictions: pd.DataFrame) -> bool:
    return "score" in predictions and bool(predictions["score"].notna().all())


def _get_scores(predictions: pd.DataFrame) -> Array:
    """Return the scores, or all zeros if any prediction lacks one."""
    if _has_scores(predictions):
        return predictions["score"].to_numpy(float)
    return np.zeros(len(predictions))


def _compute_ratios(tp: Array | int, fp: Array | int, fn: Array | int) -> dict[str, Array]:
    with np.errstate(invalid="ignore"):
        return {
            "precision": np.divide(tp, tp + fp),
            "recall": np.divide(tp, tp + fn),
            "f1": np.divide(2 * tp, 2 * tp + fp + fn),
        }


def _build_group_table(
    index: pd.Index, prediction_groups: Array, is_matched: Array, truth_groups: Array
) -> pd.DataFrame:
    """Return counts and ratios per group. A group is given as a position in `index`."""
    tp = np.bincount(prediction_groups[is_matched], minlength=len(index))
    fp = np.bincount(prediction_groups[~is_matched], minlength=len(index))
    fn = np.bincount(truth_groups, minlength=len(index)) - tp
    return pd.DataFrame({"tp": tp, "fp": fp, "fn": fn, **_compute_ratios(tp, fp, fn)}, index)


def _compute_image_metrics(
    aligned: AlignedData, is_matched: Array, matched_truth_rows: Array
) -> pd.DataFrame:
    """Return the `per_image` table. A match across a tile edge counts on its label's tile."""
    prediction_images = aligned.get_image_indices(aligned.predictions)
    truth_images = aligned.get_image_indices(aligned.truth)
    prediction_images[is_matched] = truth_images[matched_truth_rows]
    index = pd.Index(aligned.images, name="image_path")
    return _build_group_table(index, prediction_images, is_matched, truth_images)


def _compute_class_metrics(
    aligned: AlignedData, pairs: CandidatePairs, pair_rows: Array
) -> tuple[pd.DataFrame, float]:
    """Return `per_class` and `label_accuracy`, given the class-agnostic matching `pair_rows`."""
    predictions, scores = aligned.predictions, _get_scores(aligned.predictions)
    predicted_labels = to_stripped_strings(predictions[aligned.prediction_column])
    all_labels = pd.concat([predicted_labels, aligned.truth["label"]])
    class_codes, class_names = pd.factorize(all_labels, sort=True)
    prediction_classes, truth_classes = np.split(class_codes, [len(predictions)])
    is_same_class = prediction_classes[pairs.prediction_rows] == truth_classes[pairs.truth_rows]
    is_matched = pair_rows >= 0
    accuracy = float(is_same_class[pair_rows[is_matched]].mean()) if is_matched.any() else np.nan

    if not is_same_class.all():
        is_matched = match_pairs(pairs.select(is_same_class), scores) >= 0
    index = pd.Index(class_names, name="label")
    table = _build_group_table(index, prediction_classes, is_matched, truth_classes)
    average_precisions = np.full(len(table), np.nan)
    if _has_scores(predictions):
        for class_code, label_count in enumerate(table["tp"] + table["fn"]):
            in_class = prediction_classes == class_code
            curve = _compute_curve(scores[in_class], is_matched[in_class], label_count)
            average_precisions[class_code] = _compute_average_precision(curve, label_count)
    table["average_precision"] = average_precisions
    return table, accuracy


def _compute_curve(scores: Array, is_matched: Array, label_count: int) -> pd.DataFrame:
    """Return precision, recall and f1 at each distinct score, in descending order of score."""
    # Equal scores form one step, because no threshold separates them.
    negated_scores, steps = np.unique(-scores, return_inverse=True)
    tp = np.bincount(steps[is_matched], minlength=len(negated_scores)).cumsum()
    fp = np.bincount(steps[~is_matched], minlength=len(negated_scores)).cumsum()
    return pd.DataFrame({"score": -negated_scores, **_compute_ratios(tp, fp, label_count - tp)})


def _compute_average_precision(curve: pd.DataFrame, label_count: int) -> float:
    if not label_count:
        return np.nan
    interpolated_precision = np.maximum.accumulate(curve["precision"].to_numpy()[::-1])[::-1]
    return float(interpolated_precision @ np.diff(curve["recall"], prepend=0))


def _find_best_threshold(curve: pd.DataFrame, label_count: int) -> tuple[float, float]:
    """Return the score threshold with the highest F1, and that F1."""
    if not (len(curve) and label_count):
        return np.nan, np.nan
    best_row = curve["f1"].argmax()
    return _round_threshold(curve["score"].to_numpy(), best_row), float(curve["f1"].iloc[best_row])


def _round_threshold(scores: Array, last_row: int) -> float:
    """Return the shortest decimal that keeps exactly the descending `scores` up to `last_row`."""
    lowest_kept = np.float32(scores[last_row])
    highest_dropped = np.float32(scores[last_row + 1]) if last_row + 1 < len(scores) else -np.inf
    for digits in range(2, 7):
        nearest = round(scores[last_row], digits)
        rounded_down = np.floor(lowest_kept * 10**digits) / 10**digits
        for candidate in (nearest, rounded_down):
            if highest_dropped < np.float32(candidate) <= lowest_kept:
                return round(float(candidate), digits)
    return float(scores[last_row])


def _locate_outcomes(
    aligned: AlignedData, is_matched: Array, is_truth_matched: Array
) -> pd.DataFrame:
    """Return the `outcomes` table of `count_by_block`. A match is located at its label."""
    plot_ids = pd.Index(sorted({plot.id for plot in aligned.plots}), dtype="str")

    def locate(frame: gpd.GeoDataFrame, outcome: Array | str) -> pd.DataFrame:
        image_indices = aligned.get_image_indices(frame)
        bounds = shapely.bounds(frame.geometry.to_numpy())
        x, y = ((bounds[:, :2] + bounds[:, 2:]) / 2 + aligned.offsets[image_indices]).T
        regions = aligned.mosaic_ids[image_indices]
        if aligned.plots:
            # The region IDs of plots follow those of the mosaics.
            plot_indices = plot_ids.get_indexer(frame["plot_id"])
            regions = np.where(plot_indices >= 0, len(aligned.images) + plot_indices, regions)
        return pd.DataFrame({"region": regions, "x": x, "y": y, "outcome": outcome})

    false_positives = locate(aligned.predictions[~is_matched], "fp")
    labels = locate(aligned.truth, np.where(is_truth_matched, "tp", "fn"))
    return pd.concat([false_positives, labels], ignore_index=True)


def _compute_median_size(frame: gpd.GeoDataFrame) -> float:
    """Return the median square root of the bounding box areas. It is 0 for points or no rows."""
    bounds = shapely.bounds(frame.geometry.to_numpy())
    sizes = np.sqrt((bounds[:, 2:] - bounds[:, :2]).prod(axis=1))
    return float(np.median(sizes)) if len(sizes) else 0.0


def _compute_size_ratio(aligned: AlignedData, label_size: float) -> float:
    """Return `label_size` over the median prediction size, or NaN for points or too few rows."""
    if min(len(aligned.truth), len(aligned.predictions)) < _MIN_SIZE_SAMPLE_COUNT:
        return np.nan
    prediction_size = _compute_median_size(aligned.predictions)
    return label_size / prediction_size if label_size and prediction_size else np.nan


def _compute_suggested_gsd(aligned: AlignedData, size_ratio: float) -> float:
    """Return the `gsd` that would remove a size mismatch, or NaN if there is none."""
    if not is_size_mismatch(size_ratio):
        return np.nan
    gsd = aligned.gsd
    if not gsd and aligned.has_rasters:
        pixel_widths_m = aligned.compute_pixel_sizes_m()[:, 0]
        known_widths_m = pixel_widths_m[pixel_widths_m > 0]
        if len(known_widths_m):
            gsd = float(np.median(known_widths_m))
    return float(f"{gsd * size_ratio:.2g}") if gsd else np.nan
