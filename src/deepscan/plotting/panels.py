"""The content of a figure, apart from its rendering: one panel per image, and the legend."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array

from deepscan.errors import SettingsError, format_image_names
from deepscan.evaluation.report import Evaluation
from deepscan.geo.crs import get_crs_wkt, unwrap_antimeridian
from deepscan.geo.geometry import Array, translate_geometries
from deepscan.io.aoi import AreaOfInterest
from deepscan.io.image_paths import normalize_image_path
from deepscan.io.image_resolver import ImageNotFoundError, ImageResolver
from deepscan.raster.coordinates import compute_footprint, transform_to_pixels
from deepscan.raster.nodata import PixelRect
from deepscan.raster.profile import RasterProfile
from deepscan.results.locate import LocatedPredictions, locate_rasters, to_pixel_frame
from deepscan.results.reader import filter_by_score, load_predictions
from deepscan.settings.base import VectorLike

#: RGBA colors that contrast with vegetation and soil. The first three are colorblind-safe.
PALETTE = to_rgba_array(
    ["#ffe119", "#19d3ff", "#ff4fd8", "#ff7f0e", "#f2f2f2", "#7c6cff", "#ff3030", "#8cffb4",
     "#ffb8a0", "#1f5fff", "#b5ff2e", "#d9a8ff"]
)  # fmt: skip
_OTHER_CLASSES_COLOR = to_rgba_array("#9a9a9a")[0]
_TRUE, _FALSE, _MISSED = range(3)
_OUTCOME_COLORS = PALETTE[[1, 2, 0]]


class LegendEntry(NamedTuple):
    """The text and the RGBA color of one class."""

    text: str
    color: Array


class Colorbar(NamedTuple):
    """A continuous color scale, and the name of the column that it shows."""

    mappable: ScalarMappable
    label: str


@dataclass(frozen=True)
class Panel:
    """One raster or mosaic of tiles, and what is drawn over it. Geometry is in its pixels.

    Attributes:
        profile: The raster or mosaic.
        title: The text above the panel.
        geometries: N boxes, points or polygons.
        colors: N x 4 RGBA, one row per geometry.
        read_overlay: Takes a pixel rectangle and an output (height, width), and returns a
            height x width x RGBA layer.
        zones: The plots or the area of interest to outline.
        has_imagery: False if the imagery was not found, in which case `profile` is the overlay's.
    """

    profile: RasterProfile
    title: str
    geometries: Array = field(default_factory=lambda: np.empty(0, object))
    colors: Array = field(default_factory=lambda: np.empty((0, 4)))
    read_overlay: Callable[[PixelRect, tuple[int, int]], Array] | None = None
    zones: Array = field(default_factory=lambda: np.empty(0, object))
    has_imagery: bool = True


@dataclass(frozen=True)
class FigureSpec:
    """The panels of one figure.

    Attributes:
        panels: One per raster or mosaic.
        legend: The legend or colorbar that all panels share.
        resolver: Provides the read configuration of each panel's raster.
        aoi: The area of interest of the prediction, if it had one.
    """

    panels: list[Panel]
    legend: list[LegendEntry] | Colorbar
    resolver: ImageResolver
    aoi: AreaOfInterest | None = None


def build_detection_spec(
    source: VectorLike, resolver: ImageResolver, color_by: str, score_thresh: float
) -> FigureSpec:
    """Build a figure of the detections that reach `score_thresh`, colored by column `color_by`.

    Raises:
        ImageNotFoundError: The rasters of `source` are unknown, or are not those that were passed.
        SettingsError: `color_by` is not a column of `source`.
    """
    result = load_predictions(source)
    frame, paths, resolver = locate_rasters(result, resolver)
    frame = filter_by_score(frame, score_thresh)
    columns = frame.columns.drop("geometry")
    if color_by not in columns:
        raise SettingsError(f"color_by={color_by!r} is not among {', '.join(map(str, columns))}.")

    requested_images = list(resolver.explicit_sources)
    images = requested_images or list(dict.fromkeys(paths.values()))
    if requested_images and any(paths.values()):
        images = [name for name in requested_images if name in paths.values()]
        if not images:
            raise ImageNotFoundError(
                f"The result is of the {format_image_names(list(paths))}, "
                f"not the {format_image_names(requested_images)}."
            )
        frame = frame[frame["image_path"].map(paths).isin(images)]
    if not images or ("" in paths.values() and not requested_images):
        raise ImageNotFoundError("The result names no image. Pass the raster or array as image.")
    objects = to_pixel_frame(LocatedPredictions(frame, paths, resolver))
    if not objects["image_path"].isin(images).all():
        raise ImageNotFoundError(
            "The result is in pixels and names no image. Pass exactly one raster as image."
        )

    colors, legend = _assign_colors(objects[color_by], color_by)
    panels = _build_panels(objects, colors, images, resolver, _format_object_count)
    return FigureSpec(panels, legend, resolver, result.aoi)


def build_evaluation_spec(evaluation: Evaluation) -> FigureSpec:
    """Build a figure of the true predictions, the false predictions and the missed labels.

    Raises:
        ImageNotFoundError: The evaluation ran without rasters, or scored no image.
    """
    if evaluation.rasters is None or evaluation.per_image.empty:
        raise ImageNotFoundError("Cannot find the rasters. Pass them or their directory as image.")
    missed_labels = evaluation.truth[~evaluation.truth["matched"]]
    objects = pd.concat([missed_labels, evaluation.predictions], ignore_index=True)
    prediction_outcomes = np.where(evaluation.predictions["matched"], _TRUE, _FALSE)
    outcomes = np.r_[np.full(len(missed_labels), _MISSED), prediction_outcomes]

    def format_caption(rows: Array) -> str:
        tp, fp, fn = np.bincount(outcomes[rows], minlength=3)
        caption = f"{tp:,} true, {fp:,} false, {fn:,} missed"
        if len(rows):
            caption += f", F1 {2 * tp / (2 * tp + fp + fn):.2f}"
        return caption

    legend = [
        LegendEntry(f"true ({evaluation.tp:,})", _OUTCOME_COLORS[_TRUE]),
        LegendEntry(f"false ({evaluation.fp:,})", _OUTCOME_COLORS[_FALSE]),
        LegendEntry(f"missed ({evaluation.fn:,})", _OUTCOME_COLORS[_MISSED]),
    ]
    images, resolver = list(evaluation.per_image.index), evaluation.rasters
    panels = _build_panels(objects, _OUTCOME_COLORS[outcomes], images, resolver, format_caption)
    return FigureSpec(panels, legend, resolver)


def add_zones(panel: Panel, plots: gpd.GeoDataFrame | None, aoi: AreaOfInterest | None) -> Panel:
    """Return `panel` with the `plots` that intersect it as its zones, or else with `aoi`."""
    profile = panel.profile
    if plots is not None and profile.crs:
        crs = get_crs_wkt(plots)
        geometries = unwrap_antimeridian(plots.geometry.to_numpy(), crs)
        visible = geometries[shapely.intersects(geometries, compute_footprint(profile, crs))]
        return replace(panel, zones=transform_to_pixels(visible, profile, crs))
    if aoi and (profile.crs or not aoi.crs):
        outline = aoi.to_pixels(profile)
        if outline.intersects(shapely.box(0, 0, profile.width, profile.height)):
            return replace(panel, zones=np.array([outline], object))
        return replace(panel, title=f"{panel.title}: outside the area of interest")
    return panel


def format_short_names(paths: Sequence[str]) -> list[str]:
    """Return the base name of each path, with its parent directory if that name is repeated."""
    split_paths = [PurePath(path).parts for path in paths]
    name_counts = Counter(parts[-1:] for parts in split_paths)
    names = []
    for parts in split_paths:
        depth = 2 if name_counts[parts[-1:]] > 1 else 1
        names.append("/".join(parts[-depth:]))
    return names


def _assign_colors(values: pd.Series, name: str) -> tuple[Array, list[LegendEntry] | Colorbar]:
    """Return N x 4 RGBA colors and their legend: a scale for measurements, or else classes."""
    has_many_integers = values.dtype.kind in "iu" and values.nunique() > len(PALETTE)
    has_floats = values.dtype.kind == "f" and values.notna().any()
    if has_many_integers or has_floats:
        mappable = ScalarMappable(Normalize(values.min(), values.max()), colormaps["cool"])
        return mappable.to_rgba(values.to_numpy(float)), Colorbar(mappable, name)
    return _assign_class_colors(values.astype("str").fillna("none"))


def _assign_class_colors(labels: pd.Series) -> tuple[Array, list[LegendEntry]]:
    """Give the most frequent classes a palette color each, in name order, and the others gray."""
    counts = labels.value_counts()
    top_counts = counts[: len(PALETTE)].sort_index()
    legend = [
        LegendEntry(f"{name} ({count:,})", PALETTE[index])
        for index, (name, count) in enumerate(top_counts.items())
    ]
    if other_class_count := len(counts) - len(top_counts):
        text = f"{other_class_count} other classes ({len(labels) - top_counts.sum():,})"
        legend.append(LegendEntry(text, _OTHER_CLASSES_COLOR))
    # The other classes get index -1, which selects the appended color.
    color_indices = top_counts.index.get_indexer(labels)
    return np.vstack([PALETTE, _OTHER_CLASSES_COLOR])[color_indices], legend


def _format_object_count(rows: Array) -> str:
    return "1 object" if len(rows) == 1 else f"{len(rows):,} objects"


def _build_panels(
    objects: pd.DataFrame,
    colors: Array,
    images: Sequence[str],
    resolver: ImageResolver,
    format_caption: Callable[[Array], str],
) -> list[Panel]:
    """Build one panel per raster or mosaic. `format_caption` takes a panel's rows of `objects`."""
    geometries = objects["geometry"].to_numpy()
    rows_by_image = objects.groupby("image_path").indices
    short_names = dict(zip(images, format_short_names(images), strict=True))
    panels = []
    for profile in resolver.join_tiles([resolver.get_profile(name) for name in images]):
        tile_names = [normalize_image_path(tile.source.name) for tile in profile.members]
        tile_rows = [rows_by_image.get(name, np.empty(0, int)) for name in tile_names]
        rows = np.concatenate(tile_rows)
        offsets = profile.member_bounds[:, :2].repeat(list(map(len, tile_rows)), axis=0)
        heading = short_names[tile_names[0]]
        if profile.tiles:
            heading += f" and {len(tile_names) - 1} more"
        title = f"{heading}\n{format_caption(rows)}".strip()
        panel_geometries = translate_geometries(geometries[rows], offsets)
        panels.append(Panel(profile, title, panel_geometries, colors[rows]))
    return panels
