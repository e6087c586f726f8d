"""Planning of a training run: its data, starting weights, resolved settings and fingerprints."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import geopandas as gpd
import torch

from deepscan.annotations.plots import get_labeled_plots, is_sampled_plot_id
from deepscan.errors import InputError, SettingsError
from deepscan.geo.detections import infer_output_kind
from deepscan.models.base import Model
from deepscan.models.classifier import CropConfig
from deepscan.models.config import DEFAULT_BACKBONE
from deepscan.models.fingerprint import compute_fingerprint
from deepscan.models.learner import Learner
from deepscan.models.loading import load_model
from deepscan.settings.base import LabelsLike
from deepscan.settings.training import TrainSettings
from deepscan.training.data import (
    LabeledRaster,
    build_labeled_rasters,
    check_label_columns,
    check_label_coverage,
    compute_median_gsd,
    compute_median_object_size,
    get_object_mask,
)
from deepscan.training.datasets import ClassificationDataset, DetectionDataset, TrainingDataset
from deepscan.training.initialization import (
    RANDOM_BACKBONE,
    build_label_dict,
    create_learner_from_backbone,
    create_learner_from_model,
    load_backbone,
)
from deepscan.training.object_size import estimate_point_object_size
from deepscan.training.splits import (
    has_class_directories,
    read_training_split,
    resolve_split_directories,
)
from deepscan.training.validation import ValidationSet

logger = logging.getLogger(__name__)

#: Imagery that is this many times coarser than a model's `gsd` is too blurred to be upsampled.
_MAX_UPSAMPLING = 2.05
#: The largest default `window_size` when only some plots are labeled.
_MAX_PLOT_WINDOW_SIZE = 192
#: The sides of the objects that detectors learn well, in the model's pixels.
_MIN_OBJECT_SIZE, _TARGET_OBJECT_SIZE, _MAX_OBJECT_SIZE = 14, 40, 90


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    """Everything about a run that is resolved before its first step.

    Attributes:
        settings: The `TrainSettings` with the architecture's defaults filled in. It is typed `Any`
            because those optional fields are no longer `None`.
        learner: The network and its loss, with the starting weights.
        dataset: The training samples.
        validation: The held-out labels, if any.
        training_plots: Without `validation`, a detector's labeled plots, on which its score
            threshold is calibrated.
        baseline_model: The model that is fine-tuned, if it can be scored on the same labels.
        fingerprint: Equal for two runs only if one can resume from the other's checkpoint.
        validation_fingerprint: Equal for two runs only if their validation metrics are comparable.
    """

    settings: Any
    learner: Learner
    dataset: TrainingDataset
    validation: ValidationSet | None
    training_plots: ValidationSet | None
    baseline_model: Model | None
    fingerprint: str
    validation_fingerprint: str


def plan_training(source: LabelsLike, settings: TrainSettings, rank_count: int) -> TrainingPlan:
    """Read the labels and the starting weights, check that they are compatible, and fill defaults.

    Args:
        source: The `labels` argument of `train`.
        settings: The settings as the user gave them.
        rank_count: The number of ranks, each of which takes `batch_size` samples in a step.

    Raises:
        SettingsError: A setting does not suit the labels or the starting model.
        InputError: The labels cannot be used for training or validation.
        ModelError: The starting model or backbone cannot be loaded or trained.
    """
    source, settings = resolve_split_directories(source, settings)
    labels, validation_labels = read_training_split(source, settings)
    check_label_columns(labels, settings)
    objects = labels[get_object_mask(labels, settings)]
    kind = _resolve_output_kind(source, objects, settings)
    start_model = _load_start_model(kind, settings)
    if start_model is not None and start_model.spec.bands and settings.bands is None:
        settings = settings.model_copy(update={"bands": list(start_model.spec.bands)})
    label_dict = build_label_dict(list(objects["label"].unique()), start_model)
    rasters = build_labeled_rasters(labels, label_dict, settings)
    if kind:
        check_label_coverage(labels, settings)
        settings = settings.model_copy(update={"gsd": _resolve_gsd(rasters, start_model, settings)})
    elif settings.source_column:
        raise SettingsError(
            f"source_column={settings.source_column} balances a detector's windows, and does not "
            "apply to a classifier. Leave it unset."
        )

    config_values: dict[str, object] = {
        "kind": kind,
        "label_dict": label_dict,
        "bands": settings.bands,
        "gsd": settings.gsd if kind else None,
        "trained_on": _list_trained_plot_ids(start_model, labels, validation_labels),
    }
    learner, weights_fingerprint = _create_learner(start_model, config_values, settings)

    start_band_count = 3 if start_model is None else start_model.spec.band_count or 3
    keeps_band_count = len(settings.bands or "RGB") == start_band_count
    has_only_plots = bool(kind) and all(raster.plot_geometry is not None for raster in rasters)
    plot_object_count = len(objects) if has_only_plots else None
    resolved: Any = _fill_defaults(settings, learner, keeps_band_count, plot_object_count)
    baseline_model = None
    if start_model is not None and keeps_band_count and start_model.spec.kind == kind:
        baseline_model = start_model
    if resolved.retain is None:
        keeps_classes = baseline_model is not None and baseline_model.spec.label_dict == label_dict
        retain = learner.plot_retain if has_only_plots and keeps_classes else 0
        resolved = resolved.model_copy(update={"retain": retain})

    dataset = _build_dataset(rasters, kind, learner, resolved)
    validation = training_plots = validation_state = None
    if validation_labels is not None:
        validation_rasters = build_labeled_rasters(validation_labels, label_dict, resolved)
        validation = ValidationSet.from_labels(validation_labels, validation_rasters, resolved)
        _check_validation_set(validation, kind, label_dict)
        validation_state = [_get_fingerprint_state(raster) for raster in validation_rasters]
        if infer_output_kind(validation.labels.geometry.to_numpy()) == "points":
            # Metrics that a checkpoint recorded at a fixed distance are not comparable.
            validation_state.append(["distance from spacing"])
    elif has_only_plots:
        training_plots = ValidationSet.from_labels(labels, rasters, resolved)

    training_state = [
        resolved.get_fingerprint_values(),
        resolved.batch_size * rank_count,
        weights_fingerprint,
        label_dict,
        [_get_fingerprint_state(raster) for raster in rasters],
    ]
    return TrainingPlan(
        settings=resolved,
        learner=learner,
        dataset=dataset,
        validation=validation,
        training_plots=training_plots,
        baseline_model=baseline_model,
        fingerprint=compute_fingerprint(training_state),
        validation_fingerprint=compute_fingerprint([validation_state, resolved.score_thresh]),
    )


def _resolve_output_kind(
    source: LabelsLike, objects: gpd.GeoDataFrame, settings: TrainSettings
) -> str | None:
    """Return "boxes" or "points" for a detector, and `None` for a classifier."""
    if has_class_directories(source):
        if settings.task not in ("auto", "classifier"):
            raise SettingsError(
                f"{source} holds a directory for each class, which trains only a classifier, not "
                f"task={settings.task}."
            )
        return None
    if settings.task == "classifier":
        return None
    has_points = infer_output_kind(objects.geometry.to_numpy()) == "points"
    if has_points and settings.task == "boxes":
        raise SettingsError("task=boxes needs boxes or polygons, and the labels are points.")
    return "points" if has_points or settings.task == "points" else "boxes"


def _load_start_model(kind: str | None, settings: TrainSettings) -> Model | None:
    """Load the model to fine-tune, or return `None` if the run starts from a backbone."""
    if settings.model is not None:
        return load_model(settings.model)
    if kind and settings.backbone is None:
        return load_model()
    return None


def _resolve_gsd(
    rasters: list[LabeledRaster], start_model: Model | None, settings: TrainSettings
) -> float | None:
    """Return the meters per pixel to train at: `gsd`, or one that suits the imagery and labels."""
    if settings.gsd:
        return settings.gsd
    imagery_gsd = compute_median_gsd(rasters)
    model_gsd = None if start_model is None else start_model.spec.gsd
    if not imagery_gsd:
        return model_gsd
    if model_gsd and imagery_gsd > model_gsd * _MAX_UPSAMPLING:
        logger.info("The imagery is too coarse for the model's %g m (override: gsd).", model_gsd)
        model_gsd = None
    gsd = model_gsd or imagery_gsd
    object_size_m = compute_median_object_size(rasters)
    if not object_size_m:
        object_size_m = estimate_point_object_size(rasters, _TARGET_OBJECT_SIZE * gsd)
    if _MIN_OBJECT_SIZE <= object_size_m / gsd <= _MAX_OBJECT_SIZE:
        return gsd
    fitted_gsd = float(f"{max(object_size_m / _TARGET_OBJECT_SIZE, imagery_gsd / 2):.2g}")
    logger.warning(
        "The objects are about %.2g m wide, which is %.0f pixels at %g m. Training at gsd=%g, "
        "which fits them better. It is saved with the model.",
        object_size_m,
        object_size_m / gsd,
        gsd,
        fitted_gsd,
    )
    return fitted_gsd


def _list_trained_plot_ids(
    start_model: Model | None, labels: gpd.GeoDataFrame, validation_labels: gpd.GeoDataFrame | None
) -> tuple[str, ...]:
    """Return the ids of the sampled plots that the new model depends on, without duplicates."""
    plots = list(get_labeled_plots(labels))
    if validation_labels is not None:  # They determine the score threshold.
        plots += get_labeled_plots(validation_labels)
    plot_ids = [] if start_model is None else list(start_model.spec.trained_on)
    plot_ids += [plot.id for plot in plots if is_sampled_plot_id(plot.id)]
    return tuple(dict.fromkeys(plot_ids))


def _create_learner(
    start_model: Model | None, config_values: Mapping[str, object], settings: TrainSettings
) -> tuple[Learner, str]:
    """Return the learner, with new layers drawn from `seed`, and its origin's fingerprint."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if start_model is not None:
            learner = create_learner_from_model(start_model, config_values, settings)
            return learner, compute_fingerprint(start_model)
        backbone = load_backbone(settings.backbone or DEFAULT_BACKBONE)
        learner = create_learner_from_backbone(backbone, config_values, settings)
    if settings.backbone == RANDOM_BACKBONE:
        return learner, RANDOM_BACKBONE
    return learner, compute_fingerprint(backbone)


def _fill_defaults(
    settings: TrainSettings, learner: Learner, keeps_band_count: bool, plot_object_count: int | None
) -> TrainSettings:
    """Return `settings` with the architecture's defaults for those that are `None`.

    Args:
        settings: The run's settings.
        learner: The learner, which has the defaults.
        keeps_band_count: Whether the starting weights take as many bands as the new model.
        plot_object_count: The number of objects if only some plots are labeled, or else `None`.
    """
    defaults = asdict(learner.defaults)
    if plot_object_count and settings.backbone is None:
        # A plot fills only a small window, and a network soon overfits a few plots.
        defaults["window_size"] = min(defaults["window_size"], _MAX_PLOT_WINDOW_SIZE)
        plot_steps = learner.plot_min_steps + 2 * plot_object_count
        defaults["max_steps"] = min(defaults["max_steps"], plot_steps)
        # The zero has the type of `plot_rotate`, because 0 and 0.0 have different fingerprints.
        defaults["rotate"] = learner.plot_rotate * (1 if settings.flips else 0)
    if settings.backbone == RANDOM_BACKBONE:
        defaults["backbone_lr_scale"] = 1.0
    if settings.backbone == RANDOM_BACKBONE or not keeps_band_count:
        defaults["frozen_stages"] = 0
    if "size" in learner.config.network:
        defaults["window_size"] = learner.config.network["size"][0]
    updates = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return settings.model_copy(update=updates)


def _build_dataset(
    rasters: list[LabeledRaster], kind: str | None, learner: Learner, settings: Any
) -> TrainingDataset:
    if kind is None:
        crop_config = CropConfig.from_config(learner.config.network)
        return ClassificationDataset(rasters, settings, crop_config)
    return DetectionDataset(
        rasters, settings, settings.window_size, settings.gsd, as_points=kind == "points"
    )


def _check_validation_set(
    validation: ValidationSet, kind: str | None, label_dict: Mapping[str, int]
) -> None:
    labels = validation.labels
    if kind is None and not any(len(raster.labels) for raster in validation.rasters):
        raise InputError(
            "No label has its center in a validation plot, so there is no crop to classify. "
            "Validate on other plots."
        )
    if kind == "boxes" and infer_output_kind(labels.geometry.to_numpy()) == "points":
        raise InputError("The validation labels are points, which cannot score boxes.")
    if unknown_classes := sorted(set(labels["label"]) - label_dict.keys()):
        logger.warning(
            "Validation has classes that training lacks: %s.", ", ".join(unknown_classes)
        )


def _get_fingerprint_state(raster: LabeledRaster) -> list[object]:
    """Return the values that identify a raster and its labels, in the checkpoint format's order.

    The directory and the modification time are omitted, because a cluster job may copy its data to
    another disk each time that it starts.
    """
    config = raster.read_config
    filename = Path(config.profile.source.name).name
    state = [filename, raster.size, config.bands, config.stretch_key, raster.bounds, raster.labels]
    optional_state = [raster.confidences, raster.ignored_geometry, raster.source_name]
    return state + [value for value in optional_state if value is not None]
