"""Selection of the predicted classes to score: the detector's, or a crop classifier's."""

import re

import geopandas as gpd
import pandas as pd

from deepscan.errors import InputError
from deepscan.evaluation.tiles import FRAGMENT_COLUMNS
from deepscan.io.columns import to_stripped_strings
from deepscan.settings.evaluation import EvaluateSettings

#: The label columns of crop classifiers. A Shapefile has the abbreviated name.
_CLASSIFIER_COLUMN_PATTERN = re.compile(r"(cropmodel_label|crop_lbl)(_?\d+)?")


def select_class_column(
    predictions: pd.DataFrame, truth: gpd.GeoDataFrame, settings: EvaluateSettings
) -> str:
    """Return the column of `predictions` whose classes are compared with those of `truth`.

    Unless `prediction_column` is set, it is the crop classifier's column that has the most class
    names of `truth` that the detector lacks, or `label` if none has any.

    Raises:
        InputError: `predictions` has no column `prediction_column`.
    """
    if column := settings.prediction_column:
        if column not in predictions:
            available = predictions.columns.drop(["geometry", *FRAGMENT_COLUMNS], errors="ignore")
            raise InputError(
                f"The predictions have no column {column!r}. "
                f"Set prediction_column to one of {', '.join(map(str, available))}."
            )
        return column
    detector_names = set(predictions["label"].unique())
    shared_counts = {"label": 0}
    for name in filter(_CLASSIFIER_COLUMN_PATTERN.fullmatch, map(str, predictions.columns)):
        labeled_names = set(merge_corrected_classes(predictions, truth, name)["label"].unique())
        predicted_names = set(to_stripped_strings(predictions[name]).unique())
        shared_counts[name] = len((labeled_names - detector_names) & predicted_names)
    return max(shared_counts, key=shared_counts.__getitem__)


def merge_corrected_classes(
    predictions: pd.DataFrame, truth: gpd.GeoDataFrame, column: str
) -> gpd.GeoDataFrame:
    """Return `truth` with the class of each row in `label`, if it also has `column`.

    An edited copy of a result, such as a check file, may be corrected in either column. A `label`
    that is still the detector's is replaced by the row's value in `column`.
    """
    if column == "label" or column not in truth:
        return truth
    classes = to_stripped_strings(truth[column])
    is_detector_label = truth["label"].isin(predictions["label"].unique())
    return truth.assign(label=truth["label"].mask(is_detector_label & (classes != ""), classes))
