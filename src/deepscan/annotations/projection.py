"""Projection of features and plots from map coordinates to the pixels of their rasters."""

import logging
from collections.abc import Iterable, Sequence

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.annotations.annotation_set import AnnotationSet
from deepscan.annotations.plots import UNSAMPLED_ID_PREFIX, LabeledPlot, merge_plot_outlines
from deepscan.errors import InputError
from deepscan.geo.crs import get_crs_wkt, unwrap_antimeridian
from deepscan.geo.geometry import Array, extract_polygons, repair_geometries, translate_geometries
from deepscan.io.aoi import AreaOfInterest
from deepscan.io.grouped_warnings import warn_grouped
from deepscan.io.image_paths import normalize_image_path
from deepscan.io.image_resolver import ImageNotFoundError, ImageResolver
from deepscan.raster.coordinates import compute_footprint, transform_to_pixels
from deepscan.raster.profile import RasterProfile

logger = logging.getLogger(__name__)

#: A clipped piece thinner than this is an artifact of reprojecting a shared edge, and is dropped.
_MIN_CLIPPED_SIZE_PX = 0.5
#: A plot that covers less of an image than this many square pixels is dropped.
_MIN_PLOT_AREA_PX = 1


def reproject_features(
    frame: gpd.GeoDataFrame,
    annotations: AnnotationSet,
    resolver: ImageResolver,
    *,
    join_adjacent_tiles: bool,
    require_overlap: bool,
) -> gpd.GeoDataFrame:
    """Convert features from map coordinates to raster pixels, clipped to each raster.

    Args:
        frame: The rows of `annotations`, with resolved image names. A row whose `image_path` is
            `""` is assigned to every candidate raster that it intersects.
        annotations: The set that `frame` comes from.
        resolver: Provides the rasters.
        join_adjacent_tiles: Keep a feature that crosses adjacent tiles in one piece, on the tile
            under its centroid.
        require_overlap: Raise an error if no feature intersects a raster.

    Returns:
        A row for each pair of feature and raster, with the feature's index in `frame`.

    Raises:
        ImageNotFoundError: A raster is needed and cannot be found.
        InputError: The features have a CRS and a raster is not georeferenced, or
            `require_overlap` is not met.
    """
    source_name, crs = annotations.source_name, get_crs_wkt(frame)
    geometries = unwrap_antimeridian(frame.geometry.to_numpy(), crs)
    # Each target is a raster, with the rows that name it, or `None` for the rows that name none.
    targets: list[tuple[RasterProfile, Array | None]] = [
        (resolver.get_profile(image), rows)
        for image, rows in frame.groupby("image_path", sort=False).indices.items()
        if image
    ]
    unnamed_rows = np.flatnonzero(frame["image_path"].to_numpy() == "")
    if len(unnamed_rows):
        named_profiles = [profile for profile, _ in targets]
        candidates = _list_candidate_rasters(annotations, resolver, named_profiles)
        if join_adjacent_tiles:
            candidates = resolver.join_tiles(candidates)
        targets += [(profile, None) for profile in candidates]
    # A row that names its image, as in a corrected result, may extend into the adjacent tile.
    clip_named_rows = not (join_adjacent_tiles and (annotations.frame["image_path"] != "").any())

    unnamed_tree = shapely.STRtree(geometries[unnamed_rows])
    pieces = []
    for profile, named_rows in targets:
        if named_rows is not None:
            rows = named_rows
        elif crs and profile.crs:
            rows = unnamed_rows[np.sort(unnamed_tree.query(compute_footprint(profile, crs)))]
        else:
            rows = unnamed_rows
        is_only_raster = named_rows is not None or len(targets) == 1
        projected = _transform_geometries(
            geometries[rows], crs, profile, source_name, is_only_raster
        )
        if named_rows is None or clip_named_rows:
            projected = _clip_to_raster(projected, profile)
        on_raster = ~shapely.is_empty(projected)
        if on_raster.any():
            pieces.append((rows[on_raster], *_assign_to_tiles(projected[on_raster], profile)))
    if not pieces:
        if require_overlap:
            raise InputError(f"{source_name}: {_describe_mismatch(frame, targets)}")
        return frame[:0]

    rows, images, projected = map(np.concatenate, zip(*pieces, strict=True))
    table = pd.DataFrame(frame).iloc[rows].assign(image_path=images, geometry=projected)
    result = gpd.GeoDataFrame(table[pd.notna(images)])
    if outside_count := len(frame) - result.index.nunique():
        logger.info(
            "%s: %d of %d features lie on no raster.", source_name, outside_count, len(frame)
        )
    return result


def _list_candidate_rasters(
    annotations: AnnotationSet, resolver: ImageResolver, named_profiles: list[RasterProfile]
) -> list[RasterProfile]:
    """Return the rasters for features that name no image.

    They are the explicit rasters, else those that other rows name, else those next to the file.
    """
    if resolver.explicit_sources:
        profiles = [resolver.get_profile(image) for image in resolver.explicit_sources]
    elif named_profiles:
        profiles = named_profiles
    else:
        siblings = resolver.list_sibling_rasters(annotations.path)
        profiles = [resolver.get_profile(image) for image in siblings]
    if not profiles:
        raise ImageNotFoundError(
            f"{annotations.source_name} is in map coordinates. Pass its raster, or a directory of "
            "rasters, as image."
        )
    return [profile for profile in profiles if profile.is_georeferenced] or profiles[:1]


def _describe_mismatch(
    frame: gpd.GeoDataFrame, targets: Sequence[tuple[RasterProfile, Array | None]]
) -> str:
    rasters = str(targets[0][0].source)
    if len(targets) > 1:
        rasters += " or the other rasters"
    corner = ", ".join(f"{value:.8g}" for value in frame.total_bounds[:2])
    crs_name = frame.crs.name if frame.crs else "no stated CRS"
    return (
        f"no feature lies on {rasters}. The features start at {corner} in {crs_name}. "
        "Check the CRS and the raster."
    )


def _transform_geometries(
    geometries: Array,
    crs: str | None,
    profile: RasterProfile,
    source_name: str,
    is_only_raster: bool,
) -> Array:
    """Convert `geometries` from `crs` to the raster's pixels.

    Without a `crs`, they are in the raster's CRS if any of them intersects its footprint.
    Otherwise they are in pixels already, provided that `is_only_raster` rules out other rasters.
    """
    if crs and not profile.is_georeferenced:
        raise InputError(
            f"{source_name} is in map coordinates, but {profile.source} is not georeferenced. "
            "Use the georeferenced raster, or labels in pixels."
        )
    if crs is None and profile.is_georeferenced:
        if shapely.intersects(geometries, compute_footprint(profile, profile.crs)).any():
            warn_grouped(source_name, "it has no CRS, so the CRS of its raster is assumed.")
        elif is_only_raster:
            return geometries
    elif crs is None and _is_below_x_axis(geometries):
        # A GIS displays an image without georeferencing at negative y.
        return shapely.transform(geometries, lambda xy: xy * (1, -1))
    # Map coordinates have about 1e-8 px of rounding error, which would turn 10 into 9.99999999.
    # Adding 0.0 turns -0.0 into 0.0.
    projected = transform_to_pixels(geometries, profile, crs)
    return shapely.transform(projected, lambda xy: xy.round(6) + 0.0)


def _is_below_x_axis(geometries: Array) -> bool:
    min_y = shapely.total_bounds(geometries)[1]
    return bool(min_y < 0 and np.median(shapely.bounds(geometries)[:, 3]) <= 0)


def _clip_to_raster(geometries: Array, profile: RasterProfile) -> Array:
    """Clip pixel geometries to the raster. One that lies outside becomes an empty polygon."""
    size = (profile.width, profile.height)
    bounds = shapely.bounds(geometries)
    minima, maxima = bounds[:, :2], bounds[:, 2:]
    is_inside = ((minima >= 0) & (minima < size) & (maxima <= size)).all(axis=1)
    needs_clipping = ~is_inside & (shapely.area(geometries) > 0) & np.isfinite(bounds).all(axis=1)
    pieces = repair_geometries(geometries[needs_clipping])
    pieces = repair_geometries(shapely.intersection(pieces, shapely.box(0, 0, *size)))
    piece_bounds = shapely.bounds(pieces)
    is_large = (piece_bounds[:, 2:] - piece_bounds[:, :2] >= _MIN_CLIPPED_SIZE_PX).all(axis=1)
    clipped = np.where(is_inside, geometries, shapely.Polygon())
    clipped[np.flatnonzero(needs_clipping)[is_large]] = pieces[is_large]
    return clipped


def _assign_to_tiles(geometries: Array, profile: RasterProfile) -> tuple[Array, Array]:
    """Assign N geometries, in the pixels of a possibly joined raster, to its member files.

    Returns:
        The name of the tile nearest each centroid (`None` for a geometry in a gap between tiles),
        and each geometry in the pixels of that tile.
    """
    names = np.array([normalize_image_path(tile.source.name) for tile in profile.members], object)
    if not profile.tiles:
        return names.repeat(len(geometries)), geometries
    tile_boxes = shapely.box(*profile.member_bounds.T)
    tile_indices = shapely.STRtree(tile_boxes).nearest(shapely.centroid(geometries))
    tile_names = names[tile_indices]
    tile_names[~shapely.intersects(geometries, tile_boxes[tile_indices])] = None
    return tile_names, translate_geometries(geometries, -profile.member_bounds[tile_indices, :2])


def reproject_plots(
    plots: gpd.GeoDataFrame, images: Iterable[str], resolver: ImageResolver
) -> list[LabeledPlot]:
    """Convert plots to the pixels of each of `images` that they intersect, clipped to it.

    Args:
        plots: Polygons with `plot_id`. A blank ID is replaced by one from the row number.
        images: Resolved image names.
        resolver: Provides the rasters.
    """
    crs, outlines = get_crs_wkt(plots), plots.geometry.to_numpy()
    plot_ids = [
        plot_id or f"{UNSAMPLED_ID_PREFIX}{number}"
        for number, plot_id in enumerate(plots["plot_id"], 1)
    ]
    tree = shapely.STRtree(outlines)
    projected = []
    for image in images:
        if not crs and not resolver.has_image(image):
            # With no CRS and no raster, the coordinates can only be pixels.
            for plot_id, outline in zip(plot_ids, outlines, strict=True):
                projected.append(LabeledPlot(plot_id, image, outline))
            continue
        profile = resolver.get_profile(image)
        if profile.crs:
            indices = np.sort(tree.query(compute_footprint(profile, crs)))
        else:
            indices = np.arange(len(outlines))
        for index in indices:
            outline = AreaOfInterest(outlines[index], crs).to_pixels(profile).simplify(1e-3)
            # Rounding error in map coordinates would otherwise decide a center on the boundary.
            outline = shapely.set_precision(outline, 1e-4)
            outline &= shapely.box(0, 0, profile.width, profile.height)
            outline = extract_polygons(np.array([outline]))[0]
            projected.append(LabeledPlot(plot_ids[index], image, outline))
    return [plot for plot in projected if plot.outline.area >= _MIN_PLOT_AREA_PX]


def clip_plots_to_area(
    plots: Sequence[LabeledPlot],
    images: Sequence[str],
    area: AreaOfInterest,
    resolver: ImageResolver,
) -> list[LabeledPlot]:
    """Return the labeled regions of `images` that lie in `area`.

    An image's plots are clipped to `area`. On an image without plots, each polygon of `area`
    becomes a plot.
    """
    polygons = gpd.GeoDataFrame(geometry=shapely.get_parts(area.geometry), crs=area.crs)
    area_plots = reproject_plots(polygons.assign(plot_id=""), images, resolver)
    area_outlines = merge_plot_outlines(area_plots)
    clipped_plots = []
    for plot in plots:
        if plot.image in area_outlines:
            outline = plot.outline & area_outlines[plot.image]
            if outline.area >= _MIN_PLOT_AREA_PX:
                clipped_plots.append(plot._replace(outline=outline))
    images_with_plots = {plot.image for plot in plots}
    return clipped_plots + [plot for plot in area_plots if plot.image not in images_with_plots]
