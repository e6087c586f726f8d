"""Conversion of predictions and labels to one coordinate frame and one set of image names."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.annotations.annotation_set import AnnotationSet, list_labeled_images
from deepscan.annotations.assignment import assign_to_rasters
from deepscan.annotations.loading import load_annotation_sets
from deepscan.annotations.plots import LabeledPlot, get_labeled_plots, read_labeled_area
from deepscan.errors import InputError, format_image_names
from deepscan.evaluation.coco_results import load_coco_results
from deepscan.evaluation.map_grid import MapGridResolver, substitute_map_grid
from deepscan.evaluation.matching import GroupedGeometries
from deepscan.evaluation.tiles import align_tile_edges
from deepscan.geo.geometry import Array, translate_geometries
from deepscan.io.aoi import AreaOfInterest
from deepscan.io.image_paths import match_image_paths, normalize_image_path
from deepscan.io.image_resolver import ImageNotFoundError, ImageResolver
from deepscan.raster.coordinates import compute_pixel_size_m
from deepscan.results.locate import LocatedPredictions, locate_rasters, to_pixel_frame
from deepscan.results.reader import Predictions, load_predictions, warn_if_filtered
from deepscan.settings.base import DrawnOn, LabelsLike, RasterLike
from deepscan.settings.evaluation import EvaluateSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AlignedData:
    """The predictions and labels of the N images that have both, under the same image names.

    A mosaic is a set of adjacent tiles that is scored as one image. Any other image is a mosaic
    by itself.

    Attributes:
        predictions: Rows whose geometry is in the pixels of their `image_path`.
        truth: The labels, in the same coordinates.
        images: The names of the N images.
        unlabeled_images: Images that are excluded because they have no labels.
        unpredicted_images: Images that are excluded because they were not predicted.
        resolver: Provides the raster profile of an image name.
        mosaic_ids: For each image, the index of the first image of its mosaic.
        offsets: N x 2 `x, y` of each image's origin in its mosaic, in pixels.
        is_georeferenced: Whether the predictions came with a CRS.
        plots: The labeled areas of the images that are only partly labeled.
        gsd: The resolution at which the model ran, in meters per pixel, if the result records it.
        prediction_column: The column of `predictions` that holds the classes to score.
    """

    predictions: gpd.GeoDataFrame
    truth: gpd.GeoDataFrame
    images: list[str]
    unlabeled_images: list[str]
    unpredicted_images: list[str]
    resolver: ImageResolver
    mosaic_ids: Array
    offsets: Array = field(repr=False)
    is_georeferenced: bool = False
    plots: Sequence[LabeledPlot] = ()
    gsd: float | None = None
    prediction_column: str = "label"

    @property
    def has_rasters(self) -> bool:
        """Whether the pixels are those of the rasters, and not of a grid that replaces them."""
        return not isinstance(self.resolver, MapGridResolver)

    def get_image_indices(self, frame: pd.DataFrame) -> Array:
        """Return the index in `images` of each row's `image_path`."""
        return pd.Index(self.images, dtype="str").get_indexer(frame["image_path"])

    def to_mosaic_pixels(self, frame: gpd.GeoDataFrame) -> GroupedGeometries:
        """Return the geometries of `frame` in the pixels of their mosaics, grouped by mosaic ID."""
        geometries, image_indices = frame.geometry.to_numpy(), self.get_image_indices(frame)
        if self.offsets.any():
            geometries = translate_geometries(geometries, self.offsets[image_indices])
        return GroupedGeometries(geometries, self.mosaic_ids[image_indices])

    def compute_pixel_sizes_m(self) -> Array:
        """Return N x 2 meters per pixel along x and y, or NaN where that is unknown."""
        sizes = np.full((len(self.images), 2), np.nan)
        for index, name in enumerate(self.images):
            if self.resolver.has_image(name):
                size = compute_pixel_size_m(self.resolver.get_profile(name))
                if size is not None:
                    sizes[index] = size[0]
        return sizes


def align_inputs(
    predictions: LabelsLike, truth: LabelsLike, image: RasterLike | None, settings: EvaluateSettings
) -> AlignedData:
    """Load the arguments of `evaluate`, convert them to pixels and pair their images.

    If a raster is missing and both inputs have a CRS, one grid on the map replaces the rasters.

    Raises:
        ImageNotFoundError: A raster that is needed to convert coordinates is missing.
        InputError: The images of the two inputs cannot be paired.
    """
    labeled_area = read_labeled_area(settings.aoi)
    annotation_sets = load_annotation_sets(truth, settings.label_column, settings.layer)
    result = load_coco_results(predictions, annotation_sets) or load_predictions(predictions)
    _warn_about_inputs(result, annotation_sets)
    resolver = ImageResolver(image, settings.image_crs)
    try:
        return _align_in_pixels(result, annotation_sets, resolver, settings.drawn_on, labeled_area)
    except ImageNotFoundError:
        if not (result.frame.crs and all(labels.frame.crs for labels in annotation_sets)):
            raise
    logger.warning(
        "The rasters were not found, so every label counts, even one that lies outside them. "
        "Pass them as image to score only the area that was predicted."
    )
    result, annotation_sets, resolver = substitute_map_grid(result, annotation_sets)
    return _align_in_pixels(result, annotation_sets, resolver, settings.drawn_on, labeled_area)


def _warn_about_inputs(result: Predictions, annotation_sets: list[AnnotationSet]) -> None:
    """Warn about swapped arguments, filtered predictions, and labels that trained the model."""
    if "score" not in result.frame and all("score" in labels.frame for labels in annotation_sets):
        logger.warning("Only the labels have scores. The predictions come first: are they swapped?")
    warn_if_filtered(result)
    plot_ids = {plot_id for labels in annotation_sets for plot_id in labels.plot_ids}
    if plot_ids.intersection(result.metadata.trained_on):
        logger.warning("The model was trained on these plots, so it will score worse elsewhere.")


def _align_in_pixels(
    result: Predictions,
    annotation_sets: list[AnnotationSet],
    resolver: ImageResolver,
    drawn_on: DrawnOn,
    labeled_area: AreaOfInterest | None,
) -> AlignedData:
    """Convert both inputs to the pixels of their rasters, and pair their images."""
    frame, paths, resolver = locate_rasters(result, resolver)
    is_gis_truth = all(
        labels.in_map_coordinates and (labels.frame.crs or not any(labels.image_names))
        for labels in annotation_sets
    )
    # Labels from a GIS are assigned to the predicted rasters, unless the caller passed others.
    if (
        is_gis_truth
        and not resolver.explicit_sources
        and paths
        and all(map(resolver.has_image, paths.values()))
    ):
        resolver = resolver.with_images(list(paths.values()))
    truth = assign_to_rasters(
        annotation_sets,
        resolver,
        join_adjacent_tiles=True,
        drawn_on=drawn_on,
        fallback_rasters=paths.values(),
        area=labeled_area,
    )

    if not resolver.explicit_sources:
        labeled_images = list_labeled_images(truth)
        if not any(paths.values()) and frame.crs and len(frame):
            # Georeferenced predictions without an image_path are assigned to the labeled rasters.
            resolver = resolver.with_images([name for name in labeled_images if name])
            frame, paths, resolver = locate_rasters(result, resolver)
        else:
            # The labels may give the new path of a raster that has moved.
            missing_paths = [path for path in paths.values() if not resolver.has_image(path)]
            candidates = [name for name in labeled_images if name not in paths.values()]
            new_paths = match_image_paths(missing_paths, candidates)
            paths = {name: new_paths.get(path, path) for name, path in paths.items()}

    predictions = to_pixel_frame(LocatedPredictions(frame, paths, resolver))
    recorded_images = [paths[name] for name in result.metadata.images or ()]
    predicted_images = _list_predicted_images(predictions, recorded_images)
    has_whole_objects = True
    if not is_gis_truth:
        predictions, truth, has_whole_objects = align_tile_edges(
            predictions, truth, predicted_images, resolver
        )
    aligned = _pair_images(predictions, truth, predicted_images, bool(recorded_images), resolver)
    if has_whole_objects:
        aligned = _join_adjacent_tiles(aligned)
    aligned = replace(aligned, is_georeferenced=frame.crs is not None, gsd=result.metadata.gsd)
    return _drop_labels_outside(aligned, result.aoi) if result.aoi else aligned


def _list_predicted_images(predictions: pd.DataFrame, recorded_images: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*recorded_images, *predictions["image_path"].unique()]))


def _pair_images(
    predictions: gpd.GeoDataFrame,
    truth: gpd.GeoDataFrame,
    predicted_images: Sequence[str],
    is_complete: bool,
    resolver: ImageResolver,
) -> AlignedData:
    """Keep the images that are both predicted and labeled, under their predicted names.

    `is_complete` says that `predicted_images` includes the images that have no detections.
    """
    # Labels with no rows and no image names declare every predicted image empty.
    labeled_images = list_labeled_images(truth) or list(predicted_images)
    name_map = _match_image_names(labeled_images, predicted_images)
    unpredicted_images = [name for name in labeled_images if name not in name_map]
    if unpredicted_images and not is_complete:
        logger.warning(
            "The predictions do not list their images, so all labels count as missed in those "
            "with no rows: the %s. If they were never predicted, remove their labels.",
            format_image_names(unpredicted_images),
        )
        name_map |= {name: name for name in unpredicted_images}
        unpredicted_images = []
    images = list(dict.fromkeys(name_map[name] for name in labeled_images if name in name_map))
    unlabeled_images = sorted(set(predicted_images) - set(images))
    plots = [
        plot._replace(image=name_map[plot.image])
        for plot in get_labeled_plots(truth)
        if plot.image in name_map
    ]
    if unlabeled_images and not plots:
        logger.warning("Left out (no labels): the %s.", format_image_names(unlabeled_images))
    if unpredicted_images:
        logger.warning("Left out (not predicted): the %s.", format_image_names(unpredicted_images))
    truth = truth[truth["image_path"].isin(name_map)]
    truth.attrs = {key: value for key, value in truth.attrs.items() if key != "plots"}
    return AlignedData(
        predictions=predictions[predictions["image_path"].isin(images)],
        truth=truth.assign(image_path=truth["image_path"].map(name_map).astype("str")),
        images=images,
        unlabeled_images=unlabeled_images,
        unpredicted_images=unpredicted_images,
        resolver=resolver,
        mosaic_ids=np.arange(len(images)),
        offsets=np.zeros((len(images), 2)),
        plots=plots,
    )


def _match_image_names(labeled: Sequence[str], predicted: Sequence[str]) -> dict[str, str]:
    """Map labeled image names to predicted ones. An unnamed image ("") matches a sole image."""
    if "" in (*labeled, *predicted) and len(labeled) == len(predicted) == 1:
        return {labeled[0]: predicted[0]}
    if ("" in labeled) != ("" in predicted) and predicted:
        unnamed, candidates = ("labels", predicted) if "" in labeled else ("predictions", labeled)
        raise InputError(
            f"The {unnamed} name no image, and could belong to the "
            f"{format_image_names(candidates)}. Give them an image_path column, or pass their "
            "raster as image."
        )
    name_map = match_image_paths(labeled, predicted)
    if predicted and not name_map:
        raise InputError(
            "No image is on both sides. The predictions are of the "
            f"{format_image_names(predicted)}, and the labels of the {format_image_names(labeled)}."
        )
    return name_map


def _join_adjacent_tiles(aligned: AlignedData) -> AlignedData:
    """Group adjacent tiles into mosaics, so that a pair can match across a tile edge."""
    resolver = aligned.resolver
    index_by_name = {name: index for index, name in enumerate(aligned.images)}
    profiles = [resolver.get_profile(name) for name in aligned.images if resolver.has_image(name)]
    mosaic_ids, offsets = aligned.mosaic_ids.copy(), aligned.offsets.copy()
    for mosaic in resolver.join_tiles(profiles):
        if mosaic.tiles:
            names = [normalize_image_path(tile.source.name) for tile in mosaic.tiles]
            image_indices = [index_by_name[name] for name in names]
            mosaic_ids[image_indices] = image_indices[0]
            offsets[image_indices] = mosaic.member_bounds[:, :2]
    return replace(aligned, mosaic_ids=mosaic_ids, offsets=offsets)


def _drop_labels_outside(aligned: AlignedData, predicted_area: AreaOfInterest) -> AlignedData:
    """Drop the labels centered outside `predicted_area`, where no prediction can exist."""
    truth = aligned.truth
    centers = shapely.centroid(shapely.envelope(truth.geometry.to_numpy()))
    is_inside = np.zeros(len(truth), bool)
    for name, rows in truth.groupby("image_path").indices.items():
        if predicted_area.crs or aligned.resolver.has_image(name):
            outline = predicted_area.to_pixels(aligned.resolver.get_profile(name))
        else:
            outline = predicted_area.geometry  # With no CRS and no raster, it is in pixels.
        shapely.prepare(outline)
        is_inside[rows] = shapely.intersects(outline, centers[rows])
    if not is_inside.all():
        logger.info("Left out %d labels outside the area of interest.", (~is_inside).sum())
    return replace(aligned, truth=truth[is_inside])
