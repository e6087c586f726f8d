"""`evaluate`: aligns the inputs, selects the matching rule and computes the metrics."""

from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from deepscan.errors import InputError, SettingsError
from deepscan.evaluation.alignment import AlignedData, align_inputs
from deepscan.evaluation.classes import merge_corrected_classes, select_class_column
from deepscan.evaluation.distance import compute_default_distance
from deepscan.evaluation.extent import warn_if_partly_labeled
from deepscan.evaluation.map_grid import MapGridResolver
from deepscan.evaluation.matching import (
    find_containment_pairs,
    find_distance_pairs,
    find_iou_pairs,
)
from deepscan.evaluation.metrics import compute_metrics
from deepscan.evaluation.report import Evaluation
from deepscan.evaluation.tiles import add_fragment_pairs
from deepscan.geo.detections import OutputKind, infer_output_kind
from deepscan.geo.geometry import Array
from deepscan.results.reader import filter_by_score
from deepscan.settings.base import LabelsLike, RasterLike, add_settings_signature
from deepscan.settings.evaluation import DistanceUnit, EvaluateSettings


@add_settings_signature(EvaluateSettings)
def evaluate(
    predictions: LabelsLike,
    truth: LabelsLike,
    iou_threshold: float = EvaluateSettings.model_fields["iou_threshold"].default,
    *,
    image: RasterLike | None = None,
    **settings: Any,
) -> Evaluation:
    """Match predictions one to one with labels, and compute precision, recall and related metrics.

    Boxes and polygons match by IoU, a point matches a box or polygon that contains it, and two
    points match within `distance`, which by default follows the spacing of the labels. Only the
    labeled area is scored: the plots of a file from `sample`, or else whole images, and of those
    only the part inside `aoi`.

    Args:
        predictions: A result, its file, or another tool's detections, in pixel or map coordinates.
        truth: The labels: anything that `read_annotations` takes or returns, in pixel or map
            coordinates.
        iou_threshold: The IoU that two boxes or polygons must exceed to match.
        image: The rasters or their directory, if the paths in the inputs do not lead to them. If
            the rasters cannot be found and both inputs have a CRS, they are compared on the map.

    Returns:
        The metrics with their 95% intervals, tables by image and class, and the scored rows.

    Raises:
        InputError: An input cannot be read, the inputs have no image in common, or a raster that
            is needed to convert coordinates cannot be found.
        SettingsError: A setting is unknown or invalid.
    """
    config = EvaluateSettings.parse({**settings, "iou_threshold": iou_threshold})
    aligned = align_inputs(predictions, truth, image, config)
    confident_predictions = filter_by_score(aligned.predictions, config.score_thresh)
    column = select_class_column(aligned.predictions, aligned.truth, config)
    labels = merge_corrected_classes(aligned.predictions, aligned.truth, column)
    aligned = replace(
        aligned, predictions=confident_predictions, truth=labels, prediction_column=column
    )
    if config.aoi is None:
        warn_if_partly_labeled(aligned)
    evaluation = _match_and_score(aligned, config)
    if not isinstance(grid := aligned.resolver, MapGridResolver):
        return evaluation
    return replace(
        evaluation,
        predictions=grid.convert_to_map(evaluation.predictions),
        truth=grid.convert_to_map(evaluation.truth),
        rasters=None,
    )


def _match_and_score(aligned: AlignedData, settings: EvaluateSettings) -> Evaluation:
    """Find the candidate pairs by the rule that suits the geometries, and compute the metrics."""
    predictions = aligned.to_mosaic_pixels(aligned.predictions)
    truth = aligned.to_mosaic_pixels(aligned.truth)
    input_kinds = {
        infer_output_kind(side.geometries) for side in (predictions, truth) if len(side.geometries)
    }
    kind = _select_comparison_kind(input_kinds, settings)

    if kind == "points":
        unit, scales = _resolve_distance_unit(aligned, settings.distance_unit, required=True)
        max_distance = settings.distance or compute_default_distance(aligned, scales, unit)
        pairs = find_distance_pairs(predictions, truth, scales, max_distance)
        return compute_metrics(aligned, pairs, f"points within {max_distance:g} {unit}", "distance")

    if "points" in input_kinds:
        if kind == "boxes":
            predictions = predictions._replace(geometries=shapely.envelope(predictions.geometries))
            truth = truth._replace(geometries=shapely.envelope(truth.geometries))
        _, scales = _resolve_distance_unit(aligned, settings.distance_unit, required=False)
        pairs = find_containment_pairs(predictions, truth, scales)
        return compute_metrics(aligned, pairs, f"points inside {kind}", "distance")

    threshold, use_outlines = settings.iou_threshold, kind == "polygons"
    pairs = find_iou_pairs(predictions, truth, threshold, use_outlines=use_outlines)
    rows, pairs = add_fragment_pairs(
        aligned.predictions, aligned.truth, pairs, threshold, use_outlines=use_outlines
    )
    aligned = replace(aligned, predictions=rows)
    return compute_metrics(aligned, pairs, f"{kind} with IoU above {threshold:g}", "iou")


def _select_comparison_kind(input_kinds: set[OutputKind], settings: EvaluateSettings) -> OutputKind:
    """Return `settings.compare`, or for "auto" the most detailed kind that the inputs support."""
    if settings.compare != "auto":
        if input_kinds == {"points"} and settings.compare != "points":
            raise SettingsError(
                f"Points cannot be compared as {settings.compare}. Set compare=points."
            )
        return settings.compare
    area_kinds = input_kinds - {"points"}
    if "points" in input_kinds and (settings.distance or not area_kinds):
        return "points"
    return "polygons" if area_kinds == {"polygons"} else "boxes"


def _resolve_distance_unit(
    aligned: AlignedData, unit: DistanceUnit, *, required: bool
) -> tuple[str, Array]:
    """Return the name of the distance unit, and each image's pixel size (x, y) in that unit.

    `required` says that matching depends on the distance. If the distance is only reported, "auto"
    falls back to pixels whenever a pixel size is unknown.
    """
    if unit == "pixels" and not aligned.has_rasters:
        raise InputError("distance_unit=pixels needs the rasters. Pass them as image.")
    if unit != "pixels":
        pixel_sizes_m = aligned.compute_pixel_sizes_m()
        is_known = np.isfinite(pixel_sizes_m[:, 0])
        if is_known.all():
            return "metres", pixel_sizes_m
        if unit == "metres" or (required and (is_known.any() or aligned.is_georeferenced)):
            name = aligned.images[np.argmin(is_known[aligned.mosaic_ids])]
            raise InputError(
                f"The pixel size of {name or 'the image'} is unknown, so distance cannot be in "
                "metres. Pass georeferenced rasters as image, or set distance_unit=pixels."
            )
    return "pixels", np.ones((len(aligned.images), 2))
