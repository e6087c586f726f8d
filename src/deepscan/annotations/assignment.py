"""Assignment of annotation sets to their rasters, giving one frame in raster pixels."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.annotations.annotation_set import AnnotationSet, add_coordinate_columns
from deepscan.annotations.pixel_mapping import RasterPixelMapper
from deepscan.annotations.plots import (
    LabeledPlot,
    drop_rows_in_sampled_plots,
    filter_to_plots,
    serialize_plots,
)
from deepscan.annotations.projection import clip_plots_to_area, reproject_features, reproject_plots
from deepscan.errors import InputError, format_image_names
from deepscan.io.aoi import AreaOfInterest
from deepscan.io.columns import BOX_COLUMN_NAMES, POINT_COLUMN_NAMES
from deepscan.io.grouped_warnings import format_source_name, group_warnings, warn_grouped
from deepscan.io.image_paths import ANY_SUFFIX
from deepscan.io.image_resolver import ImageResolver
from deepscan.settings.base import DrawnOn

logger = logging.getLogger(__name__)


@group_warnings()
def assign_to_rasters(
    annotation_sets: Sequence[AnnotationSet],
    resolver: ImageResolver,
    *,
    join_adjacent_tiles: bool = False,
    drawn_on: DrawnOn = "auto",
    fallback_rasters: Iterable[str] = (),
    area: AreaOfInterest | None = None,
) -> gpd.GeoDataFrame:
    """Combine annotation sets into one frame in raster pixels, as `read_annotations` returns it.

    Args:
        annotation_sets: The sets from `load_annotation_sets`.
        resolver: Finds the rasters. If it has explicit rasters, other images are dropped.
        join_adjacent_tiles: Keep a feature that crosses adjacent tiles in one piece, on the tile
            under its centroid, as a prediction is.
        drawn_on: See `RasterPixelMapper`.
        fallback_rasters: See `RasterPixelMapper`.
        area: Restricts the labeled area.

    Raises:
        InputError: No annotation belongs to the rasters or to `area`, or the coordinates do not
            match their raster.
    """
    mapper = RasterPixelMapper(resolver, drawn_on, fallback_rasters)
    is_only_set = len(annotation_sets) == 1
    frames = []
    plots: list[LabeledPlot] = []
    empty_image_splits: dict[str, str] = {}
    set_counts: Counter[str] = Counter()  # For each image, the number of sets with objects on it.
    set_resolver = resolver
    for annotations in annotation_sets:
        check_file = annotations.check_file
        set_resolver = check_file.resolve_rasters(resolver) if check_file else resolver
        frame, set_empty_splits = _resolve_images(annotations, set_resolver, is_only_set)
        if _should_reproject(frame, annotations, set_resolver):
            frame = reproject_features(
                frame,
                annotations,
                set_resolver,
                join_adjacent_tiles=join_adjacent_tiles,
                require_overlap=is_only_set,
            )
        elif len(frame):
            frame = mapper.to_raster_pixels(frame, annotations.source_name, annotations.origin)
            _validate_pixel_coordinates(frame, annotations.source_name, set_resolver)
        frame = frame.set_crs(None, allow_override=True)
        if check_file or annotations.plots or area:
            images = [*frame["image_path"].unique(), *set_empty_splits]
            set_plots = _compute_labeled_plots(annotations, images, set_resolver, area)
            frame = filter_to_plots(drop_rows_in_sampled_plots(frame, plots), set_plots)
            set_empty_splits = {
                image: set_empty_splits.get(image, "") for image in frame.attrs["empty_images"]
            }
            frame.attrs = {}
            plots += set_plots
        frames.append(frame)
        empty_image_splits |= set_empty_splits
        set_counts.update(frame["image_path"].unique())
    if area and not plots:
        raise InputError("The aoi covers none of the labelled ground. Check its location and CRS.")

    nonempty_frames = [frame for frame in frames if len(frame)]
    if not nonempty_frames and not empty_image_splits:
        _raise_if_all_dropped(annotation_sets, set_resolver)
    result = add_coordinate_columns(pd.concat(nonempty_frames or frames[:1], ignore_index=True))
    # Several files may label different plots of one image. The plots of `area` are shared by all.
    images_with_plots = set() if area else {plot.image for plot in plots}
    _warn_about_duplicates(result, set_counts, images_with_plots)

    empty_images = [image for image in empty_image_splits if image not in set_counts]
    result.attrs["empty_images"] = empty_images
    splits = {name: empty_image_splits[name] for name in empty_images if empty_image_splits[name]}
    if splits:
        result.attrs["empty_splits"] = splits
    if plots:
        result.attrs["plots"] = serialize_plots(plots)
    return result


def _resolve_images(
    annotations: AnnotationSet, resolver: ImageResolver, is_only_set: bool
) -> tuple[gpd.GeoDataFrame, dict[str, str]]:
    """Resolve the set's image names, and drop images that are not among the explicit rasters.

    Returns:
        The rows, and a map from each empty image to its split (`""` for none).
    """
    paths = _resolve_image_paths(annotations, resolver, is_only_set)
    frame = annotations.frame
    frame = frame.assign(image_path=frame["image_path"].map(paths).astype("str"))
    # A source with no row at all marks the image that it resolves to as empty.
    empty_images = annotations.empty_images if annotations.image_names else ("",)
    empty_splits = {paths[name]: annotations.splits.get(name, "") for name in empty_images}
    explicit_images = resolver.explicit_sources
    if not explicit_images:
        return frame, {image: split for image, split in empty_splits.items() if image}

    is_selected = frame["image_path"].isin(explicit_images)
    if annotations.in_map_coordinates:
        is_selected |= frame["image_path"] == ""
    if not is_selected.all() and resolver.single_image is None:
        dropped_images = frame["image_path"][~is_selected].unique()
        warn_grouped(
            f"{annotations.source_name} ({dropped_images[0]})",
            "left out the labels of {n} images that are not among the given rasters.",
            len(dropped_images),
        )
    empty_splits = {name: split for name, split in empty_splits.items() if name in explicit_images}
    return frame[is_selected], empty_splits


def _resolve_image_paths(
    annotations: AnnotationSet, resolver: ImageResolver, is_only_set: bool
) -> dict[str, str]:
    """Map each image name in the source, and `""`, to its path. An unresolved name is kept."""
    names = annotations.image_names or [""]
    paths = resolver.resolve_paths(names, annotations.path)
    if len(names) == 1:
        name = names[0]
        spans_several_rasters = (
            is_only_set
            and annotations.in_map_coordinates
            and not name
            and len(annotations.frame) > 0
            and len(resolver.explicit_sources) > 1
        )
        if is_only_set and resolver.single_image is not None:
            paths[name] = resolver.single_image
        elif not spans_several_rasters and not resolver.has_image(paths.get(name, "")):
            # The file names no image, or one that has since been renamed.
            paths[name] = resolver.find_by_stem(annotations.path) or paths.get(name, "")
    elif annotations.match_by_stem:
        patterns = {
            name: PureWindowsPath(name).stem + ANY_SUFFIX
            for name in names
            if not resolver.has_image(paths[name])
        }
        matches = resolver.resolve_paths(patterns.values(), annotations.path)
        for name, pattern in patterns.items():
            if resolver.has_image(matches[pattern]):
                paths[name] = matches[pattern]
    paths.setdefault("", "")
    return paths


def _should_reproject(
    frame: gpd.GeoDataFrame, annotations: AnnotationSet, resolver: ImageResolver
) -> bool:
    """Return whether `frame` has GIS features. With no CRS and no raster, they are in pixels."""
    if not annotations.in_map_coordinates or not len(frame):
        return False
    return bool(
        frame.crs
        or resolver.explicit_sources
        or resolver.list_sibling_rasters(annotations.path)
        or any(map(resolver.has_image, frame["image_path"].unique()))
    )


def _validate_pixel_coordinates(
    frame: gpd.GeoDataFrame, source_name: str, resolver: ImageResolver
) -> None:
    """Raise `InputError` if the coordinates are normalized, or all lie outside their image.

    A wrong unit affects the whole file, so only the image with the largest coordinate is opened.
    """
    bounds = shapely.bounds(frame.geometry.to_numpy())
    image = frame["image_path"].iloc[np.abs(bounds).max(axis=1).argmax()]
    if not resolver.has_image(image):
        return
    profile = resolver.get_profile(image)
    image_bounds = bounds[frame["image_path"] == image]
    minima, maxima = image_bounds[:, :2], image_bounds[:, 2:]
    on_image = ((minima <= (profile.width, profile.height)) & (maxima >= 0)).all(axis=1)
    is_normalized = bounds.max() <= 1 and (bounds % 1).any()
    if is_normalized or not on_image.any():
        x, y = minima[0]
        raise InputError(
            f"{format_source_name(source_name, image)}: coordinates such as {x:.10g}, {y:.10g} "
            f"are not pixels of {image}, which is {profile.width} x {profile.height}. Give pixels "
            "from the top-left corner, or save map coordinates as a GIS file with their CRS."
        )


def _compute_labeled_plots(
    annotations: AnnotationSet,
    images: list[str],
    resolver: ImageResolver,
    area: AreaOfInterest | None,
) -> list[LabeledPlot]:
    """Return the regions that the set labels within `area`. `images` are its resolved images."""
    explicit_images = list(resolver.explicit_sources)
    if annotations.check_file:
        plots = reproject_plots(annotations.check_file.plots, explicit_images, resolver)
        if not plots:
            raise InputError(
                f"No plot of {annotations.source_name} lies on the "
                f"{format_image_names(explicit_images)}."
            )
        images = [plot.image for plot in plots]
    else:
        plots = _resolve_plot_images(annotations, images, resolver)
        if annotations.in_map_coordinates:
            # Inside `area`, a raster without features is labeled as empty.
            images = images + [
                image for image in explicit_images if resolver.get_profile(image).is_georeferenced
            ]
    if not area:
        return plots
    return clip_plots_to_area(plots, list(dict.fromkeys(images)), area, resolver)


def _resolve_plot_images(
    annotations: AnnotationSet, images: list[str], resolver: ImageResolver
) -> list[LabeledPlot]:
    """Return the set's pixel plots that lie on `images`, with resolved image names."""
    paths = resolver.resolve_paths([plot.image for plot in annotations.plots], annotations.path)
    if len(paths) == len(images) == 1:
        paths = dict.fromkeys(paths, images[0])
    plots = [plot._replace(image=paths.get(plot.image, plot.image)) for plot in annotations.plots]
    return [plot for plot in plots if plot.image in images]


def _raise_if_all_dropped(
    annotation_sets: Sequence[AnnotationSet], resolver: ImageResolver
) -> None:
    """Raise `InputError` if an empty result is caused by dropped objects or images."""
    if any(len(annotations.frame) for annotations in annotation_sets):
        images = format_image_names(list(resolver.explicit_sources))
        raise InputError(f"None of the labels belongs to the {images}.")
    if any(annotations.skipped_images for annotations in annotation_sets):
        raise InputError(
            f"{annotation_sets[0].source_name} labels no single object, only crowds, lines or "
            "shapes with no area, or its images were never annotated."
        )


def _warn_about_duplicates(
    frame: gpd.GeoDataFrame, set_counts: Counter[str], images_with_plots: set[str]
) -> None:
    """Warn about whole images that several files label, or else about identical rows."""
    repeated_images = [
        image for image, count in set_counts.items() if count > 1 and image not in images_with_plots
    ]
    if repeated_images:
        logger.warning(
            "More than one file labels the %s. All are kept.", format_image_names(repeated_images)
        )
        return
    key_columns = ["image_path", "label", *BOX_COLUMN_NAMES, *POINT_COLUMN_NAMES]
    if duplicate_count := frame.filter(key_columns).duplicated().sum():
        logger.warning("%d labels repeat another exactly. All are kept.", duplicate_count)
