"""Validation of a model on held-out labels, through the prediction pipeline that will run it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
import torch
from scipy.stats import binomtest

from deepscan.annotations.annotation_set import list_labeled_images
from deepscan.evaluation.api import evaluate
from deepscan.evaluation.comparison import compare
from deepscan.evaluation.intervals import TOO_FEW_LABELS, IntervalEstimate, format_interval
from deepscan.evaluation.report import Evaluation
from deepscan.geo.geometry import Array
from deepscan.models.base import Model
from deepscan.models.classifier import CropClassifier
from deepscan.prediction.classify import CropClassifierRunner
from deepscan.prediction.pipeline import predict_tile
from deepscan.raster.coordinates import transform_to_map
from deepscan.settings.evaluation import CompareMode
from deepscan.settings.training import TrainSettings
from deepscan.training.data import LabeledRaster, get_object_mask

#: On training plots, a threshold is acceptable if its F1 is within this of the best.
_F1_TOLERANCE = 0.03
#: The raster pixels that are predicted around a plot, to detect the objects on its edge.
_PLOT_MARGIN = 64
_SIGNIFICANCE_LEVEL = 0.05
#: The training settings that are passed on to `predict_tile`.
_PREDICT_SETTING_NAMES = {
    "bands", "value_offset", "value_scale", "fill", "gsd", "image_gsd", "image_crs", "precision",
}  # fmt: skip
#: Attributes of an `Evaluation`, which are also keys in `training.json`.
_DETECTOR_METRIC_NAMES = (
    "precision", "recall", "f1", "f1_low", "f1_high", "count_bias", "count_bias_low",
    "count_bias_high",
)  # fmt: skip

Metrics = dict[str, float]
#: The input of a paired comparison: a detector's evaluation, or whether each crop is correct.
ValidationOutcomes = Evaluation | Array


class TrainingVerdict(NamedTuple):
    """How a trained model compares with the model that was fine-tuned.

    Attributes:
        word: "better", "worse", "about the same" or "too few labels to tell".
        change: The metric and its change, such as "accuracy by +0.050".
    """

    word: str
    change: str


@dataclass(frozen=True, eq=False)
class ValidationSet:
    """The labels that a model is scored on.

    Attributes:
        labels: The objects, as a frame from `read_annotations`.
        rasters: The same labels by raster, with the regions to ignore.
        settings: The run's settings.
    """

    labels: gpd.GeoDataFrame
    rasters: list[LabeledRaster]
    settings: TrainSettings

    @classmethod
    def from_labels(
        cls, labels: gpd.GeoDataFrame, rasters: list[LabeledRaster], settings: TrainSettings
    ) -> ValidationSet:
        """Create the set from `labels`, dropping the rows that only mark regions to ignore."""
        objects = labels[get_object_mask(labels, settings)].copy()
        images_with_objects = set(objects["image_path"])
        objects.attrs["empty_images"] = [
            name for name in list_labeled_images(labels) if name not in images_with_objects
        ]
        return cls(objects, rasters, settings)

    def score_model(self, model: Model, device: torch.device) -> tuple[Metrics, ValidationOutcomes]:
        """Return the metrics of `model`, and its outcomes for `compare_outcomes`.

        A detector is scored at `score_thresh`, or else at the threshold with the best F1.
        """
        if isinstance(model, CropClassifier):
            return self._score_classifier(model, device)
        with _suppress_log_warnings():
            evaluate_detections = self._build_evaluator(model, device)
            sweep = evaluate_detections()
            threshold = self.settings.score_thresh
            if threshold is None and sweep.tp:
                threshold = _round_threshold_down(sweep.best_score_thresh)
            elif threshold is None:
                threshold = model.spec.score_thresh
            evaluation = evaluate_detections(score_thresh=threshold)
        metrics = {name: getattr(evaluation, name) for name in _DETECTOR_METRIC_NAMES}
        if self.labels["label"].nunique() > 1:
            metrics["label_accuracy"] = evaluation.label_accuracy
        metrics["average_precision"] = sweep.average_precision
        metrics["score_thresh"] = threshold
        return metrics, evaluation

    def calibrate_threshold(self, model: Model, device: torch.device) -> float:
        """Return the threshold nearest to the model's whose F1 is within tolerance of the best.

        The model was trained on these labels, so their best threshold would be too high elsewhere.
        """
        with _suppress_log_warnings():
            evaluate_detections = self._build_evaluator(model, device)
            curve = evaluate_detections().curve
        scores, f1 = curve["score"], curve["f1"]
        if not f1.any():
            return model.spec.score_thresh
        acceptable_scores = scores[f1 >= f1.max() - _F1_TOLERANCE]
        # Any threshold above the next lower score keeps the same detections.
        lower_scores = scores[scores < acceptable_scores.min()]
        min_threshold = max(lower_scores, default=model.min_validation_score) + 0.001
        threshold = np.clip(model.spec.score_thresh, min_threshold, acceptable_scores.max())
        return _round_threshold_down(threshold)

    def _build_evaluator(self, model: Model, device: torch.device) -> Callable[..., Evaluation]:
        """Predict once at a low threshold, and return `evaluate` bound to those detections."""
        sources = [raster.read_config.profile.source for raster in self.rasters]
        detections = predict_tile(
            sources,
            model=model,
            score_thresh=min(model.min_validation_score, self.settings.score_thresh or 1),
            aoi=self._build_plot_aoi(),
            join_tiles=False,  # Each raster has separate labels, which end at its edge.
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            progress=False,
            **self.settings.model_dump(include=_PREDICT_SETTING_NAMES),
        )
        detections = self._drop_ignored_rows(detections)
        labels = self._drop_ignored_rows(self.labels)
        compare_mode: CompareMode = "auto" if model.spec.kind == "points" else "boxes"
        return partial(evaluate, detections, labels, image=sources, compare=compare_mode)

    def _build_plot_aoi(self) -> gpd.GeoSeries | None:
        """Return the buffered plots on the map, or `None` if a raster lacks plots or a CRS."""
        crs = self.rasters[0].read_config.profile.crs
        geometries = []
        for raster in self.rasters:
            profile = raster.read_config.profile
            if raster.plot_geometry is None or not profile.crs:
                return None
            buffered = shapely.buffer(raster.plot_geometry, _PLOT_MARGIN)
            geometries.append(transform_to_map(buffered, profile, crs=crs))
        return gpd.GeoSeries(geometries, crs=crs)

    def _drop_ignored_rows(self, frame: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
        """Return the boxes or points of `frame` whose center lies in no region to ignore."""
        x = frame.filter(["x", "xmin", "xmax"]).mean(axis=1)
        y = frame.filter(["y", "ymin", "ymax"]).mean(axis=1)
        is_ignored = np.zeros(len(frame), bool)
        for raster in self.rasters:
            if raster.ignore_regions is not None:
                rows = (frame["image_path"] == raster.read_config.profile.source.name).to_numpy()
                is_ignored[rows] = shapely.contains_xy(raster.ignore_regions, x[rows], y[rows])
        return frame[~is_ignored]

    def _score_classifier(
        self, model: CropClassifier, device: torch.device
    ) -> tuple[Metrics, Array]:
        runner = CropClassifierRunner(model, [device], self.settings.precision, None)
        predicted_by_raster = []
        for raster in self.rasters:
            if len(raster.labels):
                class_names, _ = runner.classify_boxes(raster.read_config, raster.bounds)
                predicted_by_raster.append(class_names)
        expected = np.concatenate([raster.class_names for raster in self.rasters])
        is_correct = pd.Series(np.concatenate(predicted_by_raster) == expected)
        metrics = {
            "accuracy": float(is_correct.mean()),
            "balanced_accuracy": float(is_correct.groupby(expected).mean().mean()),
        }
        return metrics, is_correct.to_numpy()


def compare_outcomes(
    before: ValidationOutcomes | None, after: ValidationOutcomes | None
) -> TrainingVerdict | None:
    """Compare two models' outcomes on the same labels. Return `None` if they are not comparable."""
    if isinstance(before, Evaluation) and isinstance(after, Evaluation):
        comparison = compare(before, after)
        gain = IntervalEstimate(comparison.f1_gain, comparison.f1_gain_low, comparison.f1_gain_high)
        return TrainingVerdict(comparison.verdict, f"F1 by {format_interval(gain, '+.3f')}")
    if not (isinstance(before, np.ndarray) and isinstance(after, np.ndarray)):
        return None
    # McNemar's exact test, which uses only the crops on which the two models disagree.
    gained_count = int((after & ~before).sum())
    lost_count = int((before & ~after).sum())
    discordant_count = gained_count + lost_count
    change = f"accuracy by {(gained_count - lost_count) / len(after):+.3f}"
    if discordant_count and binomtest(gained_count, discordant_count).pvalue < _SIGNIFICANCE_LEVEL:
        return TrainingVerdict("better" if gained_count > lost_count else "worse", change)
    return TrainingVerdict(TOO_FEW_LABELS, change)


def format_metrics(metrics: Metrics) -> str:
    """Format `metrics` on one line, each with its interval if it has one."""
    parts = []
    for name, value in metrics.items():
        if name == "step" or name.endswith(("_low", "_high")):
            continue
        low, high = metrics.get(f"{name}_low", np.nan), metrics.get(f"{name}_high", np.nan)
        parts.append(f"{name} {format_interval(IntervalEstimate(value, low, high), '.3f')}")
    return ", ".join(parts)


def _round_threshold_down(threshold: float) -> float:
    """Round down to three decimals, so that the detection with this score is still kept."""
    return float(np.floor(threshold * 1000 + 1e-6) / 1000)


@contextmanager
def _suppress_log_warnings() -> Iterator[None]:
    """Log only errors. Planning has already logged the warnings about the rasters and labels."""
    package_logger = logging.getLogger("deepscan")
    previous_level = package_logger.level
    package_logger.setLevel(max(package_logger.getEffectiveLevel(), logging.ERROR))
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)
