"""Reading of labels or class directories, and their split into training and validation sets."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import geopandas as gpd
import pandas as pd
import shapely

from deepscan.annotations.annotation_set import list_labeled_images
from deepscan.annotations.loading import find_annotation_files
from deepscan.annotations.plots import (
    filter_to_plots,
    get_labeled_plots,
    merge_plot_outlines,
    serialize_plots,
)
from deepscan.annotations.reader import read_annotations, read_splits
from deepscan.errors import InputError, SettingsError, format_image_names
from deepscan.io.columns import normalize_scores
from deepscan.raster.inputs import resolve_sources
from deepscan.raster.profile import read_profile
from deepscan.raster.sources import RASTER_SUFFIXES
from deepscan.settings.base import LabelsLike
from deepscan.settings.training import TrainSettings
from deepscan.training.data import get_object_mask

logger = logging.getLogger(__name__)

_VALIDATION_DIRECTORY_NAMES = ("valid", "val", "validation")


def resolve_split_directories(
    source: LabelsLike, settings: TrainSettings
) -> tuple[LabelsLike, TrainSettings]:
    """Resolve a directory that holds `train` and `valid` subdirectories.

    Returns:
        The `train` directory, and `settings` with the other as `validation`, unless that or
        `holdout` is already set. Any other `source` is returned unchanged.

    Raises:
        InputError: Both subdirectories exist, but `train` holds no labels.
    """
    root = _get_directory_without_annotations(source)
    if root is None:
        return source, settings
    subdirectories = {path.name.lower(): path for path in sorted(root.iterdir()) if path.is_dir()}
    train_directory = subdirectories.get("train")
    if train_directory is None:
        return source, settings
    validation_directory = next(
        (subdirectories[name] for name in _VALIDATION_DIRECTORY_NAMES if name in subdirectories),
        None,
    )
    if not (find_annotation_files(train_directory) or has_class_directories(train_directory)):
        if validation_directory is None:
            return source, settings  # A class may be named "train".
        raise InputError(
            f"{root} is split into {train_directory.name} and {validation_directory.name}, but "
            f"{train_directory.name} holds neither a label file nor a directory for each class. "
            "Pass the labels themselves."
        )
    if validation_directory is None or settings.validation is not None or settings.holdout:
        logger.info("Training on %s.", train_directory)
        return train_directory, settings
    logger.info("Training on %s, and validating on %s.", train_directory, validation_directory)
    return train_directory, settings.model_copy(update={"validation": validation_directory})


def has_class_directories(source: LabelsLike) -> bool:
    """Return whether `source` is a directory with subdirectories of images and no label file."""
    root = _get_directory_without_annotations(source)
    if root is None:
        return False
    return any(file.suffix.lower() in RASTER_SUFFIXES for file in root.glob("[!.]*/[!.]*"))


def read_training_split(
    source: LabelsLike, settings: TrainSettings
) -> tuple[gpd.GeoDataFrame, gpd.GeoDataFrame | None]:
    """Read the training labels, and the validation labels if there are any.

    Returns:
        Both sets as `read_annotations` returns them. The second may be `None`.

    Raises:
        InputError: A set holds no object, or the two sets label the same area.
        SettingsError: `holdout` names a column, value or plot that the labels lack.
    """
    options = settings.model_dump(include={"label_column", "layer", "drawn_on", "image_crs"})
    if has_class_directories(source):
        training, validation = _read_class_directories(source), None
    else:
        training, validation = read_splits(source, settings.image, aoi=settings.aoi, **options)
    if settings.holdout:
        training, validation = _split_holdout(training, settings.holdout)
    elif settings.validation is not None:
        if has_class_directories(settings.validation):
            validation = _read_class_directories(settings.validation)
        else:
            validation = read_annotations(settings.validation, settings.image, **options)
        if overlapping_images := _find_overlapping_images(training, validation):
            raise InputError(
                f"Training and validation share the {format_image_names(overlapping_images)}, "
                "which would inflate the score. Validate on other images, or on other plots."
            )
    for split_name, labels in (("training", training), ("validation", validation)):
        if labels is not None and settings.label_scores and "score" in labels:
            labels["score"] = normalize_scores(labels["score"], f"The {split_name} set")
        if labels is not None and not get_object_mask(labels, settings).any():
            raise InputError(f"The {split_name} labels hold no object.")
    return training, validation


def _get_directory_without_annotations(source: LabelsLike) -> Path | None:
    """Return `source` as a path, if it is a directory that holds no label file."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    return path if path.is_dir() and not find_annotation_files(path) else None


def _read_class_directories(source: LabelsLike) -> gpd.GeoDataFrame:
    """Return a box that covers each image, labeled with the name of its subdirectory."""
    rows = []
    for class_directory in sorted(Path(str(source)).expanduser().glob("[!.]*/")):
        for image in resolve_sources(class_directory):
            profile = read_profile(image)
            extent = shapely.box(0, 0, profile.width, profile.height)
            rows.append((image.name, class_directory.name, extent))
    return gpd.GeoDataFrame(pd.DataFrame(rows, columns=["image_path", "label", "geometry"]))


def _find_overlapping_images(training: gpd.GeoDataFrame, validation: gpd.GeoDataFrame) -> list[str]:
    """Return the images that both sets label, except those on which their plots are disjoint."""
    training_names = {os.path.realpath(name): name for name in list_labeled_images(training)}
    training_plots = merge_plot_outlines(get_labeled_plots(training))
    validation_plots = merge_plot_outlines(get_labeled_plots(validation))
    overlapping = []
    for name in list_labeled_images(validation):
        training_name = training_names.get(os.path.realpath(name))
        if training_name is None:
            continue
        if training_name in training_plots and name in validation_plots:
            shared_pixels = (training_plots[training_name] & validation_plots[name]).area
            if shared_pixels < 1:
                continue
        overlapping.append(name)
    return overlapping


def _split_holdout(
    labels: gpd.GeoDataFrame, holdout: Mapping[str, object]
) -> tuple[gpd.GeoDataFrame, gpd.GeoDataFrame]:
    """Split `labels` into a training and a validation set.

    An image is held out if any of its rows has one of the values in `holdout`. Labels that have
    plots are split by plot instead, if the only key of `holdout` is `plot`.
    """
    plots = get_labeled_plots(labels)
    if plots and list(holdout) == ["plot"]:
        return _split_by_plot(labels, _to_string_set(holdout["plot"]))
    holdout_images: set[str] = set()
    for column, values in holdout.items():
        holdout_images |= _find_images_with_values(labels, column, _to_string_set(values))
    is_held_out = labels["image_path"].isin(holdout_images)
    training, validation = labels[~is_held_out].copy(), labels[is_held_out].copy()
    training.attrs["plots"] = serialize_plots(
        plot for plot in plots if plot.image not in holdout_images
    )
    validation.attrs = {
        "plots": serialize_plots(plot for plot in plots if plot.image in holdout_images)
    }
    return training, validation


def _split_by_plot(
    labels: gpd.GeoDataFrame, holdout_numbers: set[str]
) -> tuple[gpd.GeoDataFrame, gpd.GeoDataFrame]:
    """Hold out the plots whose ids end in one of `holdout_numbers`."""
    plots = get_labeled_plots(labels)
    numbers = [plot.id.rpartition("-")[2] for plot in plots]
    if unknown_numbers := holdout_numbers - set(numbers):
        available = ", ".join(dict.fromkeys(numbers))
        raise SettingsError(
            f"holdout: there is no plot {min(unknown_numbers)}. There are {available}."
        )
    validation_plots = [
        plot for plot, number in zip(plots, numbers, strict=True) if number in holdout_numbers
    ]
    training_plots = [plot for plot in plots if plot not in validation_plots]
    return filter_to_plots(labels, training_plots), filter_to_plots(labels, validation_plots)


def _find_images_with_values(labels: gpd.GeoDataFrame, column: str, values: set[str]) -> set[str]:
    """Return the images that have a row with one of `values`. A file name matches `image_path`."""
    if column not in labels:
        raise SettingsError(
            f"holdout names the column {column!r}, but the labels have only "
            f"{', '.join(map(str, labels.columns))}."
        )
    column_values = labels[column].astype(str)
    images: set[str] = set()
    for value in sorted(values):
        matches = column_values == value
        if column == "image_path" and not matches.any():
            matches = column_values.map(os.path.basename) == value
        if not matches.any():
            available = ", ".join(column_values.dropna().unique()[:8])
            raise SettingsError(f"holdout: no label has {column}={value}. There are {available}.")
        images.update(labels["image_path"][matches])
    return images


def _to_string_set(value_or_values: object) -> set[str]:
    if isinstance(value_or_values, list | tuple):
        return set(map(str, value_or_values))
    return {str(value_or_values)}
