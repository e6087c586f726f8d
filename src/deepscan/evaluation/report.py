"""`Evaluation`: the result of `evaluate`, with its JSON form and its printed report."""

import json
from dataclasses import dataclass, field, fields

import geopandas as gpd
import numpy as np
import pandas as pd

from deepscan.evaluation.intervals import TOO_FEW_LABELS, IntervalEstimate, format_interval
from deepscan.io.image_resolver import ImageResolver
from deepscan.io.sidecar import JsonObject

#: Concentric boxes whose sides differ by a larger factor can hardly reach an IoU of 0.4.
_MAX_SIZE_RATIO = 1.5
#: A count is reported as unbiased only if its whole interval is within this fraction of 0.
_MAX_NEGLIGIBLE_BIAS = 0.25
_NOT_SERIALIZED = {"serialize": False}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The agreement of predictions with labels, as `evaluate` returns it. Print it for a report.

    A metric with nothing to count is NaN. Only `per_class` and `label_accuracy` depend on classes.

    Attributes:
        rule: The matching rule as text, such as "boxes with IoU above 0.4".
        tp: The number of matches (true positives).
        fp: The number of predictions with no label (false positives).
        fn: The number of labels with no prediction (false negatives).
        precision: The fraction of predictions that match a label, pooled over all images.
        recall: The fraction of labels that match a prediction, pooled over all images.
        f1: The harmonic mean of `precision` and `recall`.
        f1_low: The lower limit of the 95% interval of `f1`.
        f1_high: The upper limit of the 95% interval of `f1`.
        count_bias: Predictions divided by labels, minus 1. 0.2 is a count that is 20% too high.
        count_bias_low: The lower limit of the 95% interval of `count_bias`.
        count_bias_high: The upper limit of the 95% interval of `count_bias`.
        too_few_labels: Whether the labels are too few or too clustered to assess the model.
        size_ratio: The median width of the labels divided by that of the predictions.
        suggested_gsd: The `gsd` to predict with, in meters per pixel, if `size_ratio` is above 1.5
            or below two thirds. Otherwise NaN.
        plots: The number of plots that were scored, or 0 if whole images were.
        mean_image_precision: The mean precision of the images for which it is defined.
        mean_image_recall: The mean recall of the images for which it is defined.
        mean_image_f1: The mean F1 of the images for which it is defined.
        average_precision: The area under the interpolated precision-recall curve.
        best_score_thresh: The `score_thresh` that gives the highest pooled F1.
        best_f1: The F1 at `best_score_thresh`.
        is_curve_truncated: Whether `best_score_thresh` is at the lowest score of the predictions,
            so that a lower threshold, which was not seen, may be better.
        label_accuracy: The fraction of matches whose classes agree.
        prediction_column: The column of the predictions whose classes were scored.
        unlabelled_images: The images that were left out because they have no labels.
        unpredicted_images: The images that were left out because they were not predicted.
        per_image: tp, fp, fn, precision, recall and f1, indexed by `image_path`.
        per_class: The same columns and average_precision, indexed by `label`. Here a match also
            needs equal classes.
        blocks: tp, fp and fn of each spatial block, from which the intervals are computed.
        curve: Precision, recall and f1 at each distinct score, in descending order of score.
        predictions: The scored predictions, with their original index and the added columns
            `matched`, `truth_index`, and `iou` or `distance`.
        truth: The scored labels, with the added column `matched`.
        rasters: The rasters that `plot` draws, or `None` if the evaluation ran without them.
    """

    # The field names are also the keys of the JSON that `deepscan evaluate` saves.
    rule: str
    tp: int
    fp: int
    fn: int
    precision: float
    recall: float
    f1: float
    f1_low: float
    f1_high: float
    count_bias: float
    count_bias_low: float
    count_bias_high: float
    too_few_labels: bool
    size_ratio: float
    suggested_gsd: float
    plots: int
    mean_image_precision: float
    mean_image_recall: float
    mean_image_f1: float
    average_precision: float
    best_score_thresh: float
    best_f1: float
    is_curve_truncated: bool
    label_accuracy: float
    prediction_column: str
    unlabelled_images: list[str]
    unpredicted_images: list[str]
    per_image: pd.DataFrame
    per_class: pd.DataFrame
    blocks: pd.DataFrame = field(metadata=_NOT_SERIALIZED)
    curve: pd.DataFrame = field(metadata=_NOT_SERIALIZED)
    predictions: gpd.GeoDataFrame = field(metadata=_NOT_SERIALIZED)
    truth: gpd.GeoDataFrame = field(metadata=_NOT_SERIALIZED)
    rasters: ImageResolver | None = field(metadata=_NOT_SERIALIZED)

    def to_dict(self) -> JsonObject:
        """Convert the evaluation to values that JSON can store.

        Returns:
            Every attribute except `blocks`, `curve`, `predictions`, `truth` and `rasters`. Tables
            become dictionaries keyed by their index, and NaN becomes `None`.
        """
        record = {}
        for attribute in fields(self):
            if not attribute.metadata.get("serialize", True):
                continue
            value = getattr(self, attribute.name)
            if isinstance(value, pd.DataFrame):
                value = json.loads(value.to_json(orient="index"))
            elif isinstance(value, float) and np.isnan(value):
                value = None
            record[attribute.name] = value
        return record

    def __repr__(self) -> str:
        scope = f"{len(self.per_image)} image(s)"
        if self.plots:
            scope += f", inside {self.plots} plot(s)"
        lines = [
            f"{scope}, matching {self.rule}",
            f"TP {self.tp}  FP {self.fp}  FN {self.fn}",
            f"Pooled:          precision {self.precision:.3f}  recall {self.recall:.3f}  "
            f"F1 {self.f1:.3f}",
            f"Mean per image:  precision {self.mean_image_precision:.3f}  "
            f"recall {self.mean_image_recall:.3f}  F1 {self.mean_image_f1:.3f}",
        ]
        if self.tp + self.fn:
            lines += [self._format_f1(), self._format_count_bias()]
        if not np.isnan(self.best_f1):
            lines.append(
                f"Average precision {self.average_precision:.3f}; best F1 {self.best_f1:.3f} "
                f"at score_thresh={self.best_score_thresh:g}"
            )
        if self.is_curve_truncated:
            lines.append(
                "That is at the lowest score in the result, so lower thresholds were not seen. "
                "Predict and evaluate with a lower score_thresh to find the best."
            )
        if self.unlabelled_images:
            lines.append(f"Left out (no labels): {len(self.unlabelled_images)} image(s)")
        if self.unpredicted_images:
            lines.append(f"Left out (not predicted): {len(self.unpredicted_images)} image(s)")
        if is_size_mismatch(self.size_ratio):
            lines.append(self._format_size_advice())
        if len(self.per_class) > 1:
            lines += [
                "",
                f"The class in {self.prediction_column} agrees for {self.label_accuracy:.3f} of "
                "the matches. With the class required to agree:",
            ]
            lines.append(self.per_class.reset_index().to_string(index=False, float_format="%.3f"))
        return "\n".join(lines)

    def _format_f1(self) -> str:
        f1 = IntervalEstimate(self.f1, self.f1_low, self.f1_high)
        line = f"F1 {format_interval(f1, '.3f')}"
        return f"{line}: {TOO_FEW_LABELS}" if self.too_few_labels else line

    def _format_count_bias(self) -> str:
        bias = IntervalEstimate(self.count_bias, self.count_bias_low, self.count_bias_high)
        verdict: str
        if self.too_few_labels:
            verdict = TOO_FEW_LABELS
        elif bias.low > 0:
            verdict = "the model counts too many"
        elif bias.high < 0:
            verdict = "the model counts too few"
        elif max(-bias.low, bias.high) < _MAX_NEGLIGIBLE_BIAS:
            verdict = "no bias is shown"
        else:
            verdict = TOO_FEW_LABELS
        return f"Count bias {format_interval(bias, '+.1%')}: {verdict}"

    def _format_size_advice(self) -> str:
        ratio, gsd = self.size_ratio, self.suggested_gsd
        setting = f"gsd={gsd:g}" if gsd > 0 else f"{ratio:.2g} times the gsd"
        return (
            f"The labels are much {'larger' if ratio > 1 else 'smaller'} than the detections: "
            f"{ratio:.2g} times as wide. Try predicting with {setting}, and with image_gsd if the "
            "images are not georeferenced."
        )


def is_size_mismatch(size_ratio: float) -> bool:
    """Return whether labels `size_ratio` times as wide as the predictions can hardly match them."""
    return size_ratio > _MAX_SIZE_RATIO or size_ratio < 1 / _MAX_SIZE_RATIO
