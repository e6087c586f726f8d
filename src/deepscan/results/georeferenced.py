"""A result in map coordinates, with the rasters and the area of interest that it covers."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from affine import Affine

from deepscan.errors import InputError, format_image_names
from deepscan.geo.crs import get_crs_wkt, is_local_crs, reproject_frame
from deepscan.geo.geometry import Array
from deepscan.io.aoi import AreaOfInterest
from deepscan.io.image_resolver import ImageResolver
from deepscan.raster.coordinates import transform_to_map
from deepscan.raster.profile import RasterProfile
from deepscan.raster.read_config import ReadConfig
from deepscan.raster.sources import SIDECAR_SUFFIX
from deepscan.results.coverage import is_covered_by_earlier_raster
from deepscan.results.locate import LocatedPredictions, to_pixel_frame
from deepscan.results.projection import MetricProjection, compute_count_points
from deepscan.results.reader import Predictions, filter_by_score

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GeoreferencedResult:
    """The detections to count, and the rasters that define the surveyed area.

    Attributes:
        frame: The detections that intersect `aoi`, with a CRS and non-empty geometry.
        raster_paths: The resolved path of each raster, by its name in `image_path`. If it is empty,
            every zone counts as fully imaged.
        images: The resolver that reads the rasters.
        aoi: The prediction's area of interest, in the CRS of `frame`.
    """

    frame: gpd.GeoDataFrame
    raster_paths: dict[str, str]
    images: ImageResolver
    aoi: AreaOfInterest | None

    @classmethod
    def from_predictions(
        cls,
        predictions: Predictions,
        frame: gpd.GeoDataFrame,
        raster_paths: dict[str, str],
        images: ImageResolver,
    ) -> GeoreferencedResult:
        """Combine the metadata of `predictions` with `frame`, its rows in map coordinates."""
        frame = frame[~(frame.geometry.isna() | frame.geometry.is_empty)]
        crs = get_crs_wkt(frame)
        aoi = None
        if crs == get_crs_wkt(predictions.frame):
            aoi = predictions.aoi
        elif predictions.metadata.aoi:
            # The AOI is in the map coordinates to which `image_crs` has now assigned a CRS.
            aoi = AreaOfInterest(shapely.from_wkt(predictions.metadata.aoi), crs)
        if aoi is not None:
            frame = _drop_rows_outside_aoi(frame, aoi)
        return cls(frame, raster_paths, images, aoi)

    @cached_property
    def profiles(self) -> dict[str, RasterProfile]:
        """The profile of each raster, by name."""
        return {name: self.images.get_profile(path) for name, path in self.raster_paths.items()}

    def select_projection(self, plots: gpd.GeoDataFrame | None = None) -> MetricProjection:
        """Select the metric projection to count in. `plots` locate it if there are no rasters."""
        profiles = list(self.profiles.values())
        return MetricProjection.from_rasters(profiles, self.frame.crs.to_wkt(), plots)

    def reproject(
        self, projection: MetricProjection
    ) -> tuple[gpd.GeoDataFrame, dict[str, shapely.Geometry]]:
        """Reproject the detections and the raster footprints to `projection`.

        Returns:
            The detections with an added `_count_point` column, and the footprints by raster name.
            Ground that joined tiles share belongs to the first, so a footprint may be empty.

        Raises:
            InputError: None of a raster's detections lies on it.
        """
        outlines: dict[RasterProfile, shapely.Geometry] = {}
        for surface in self.images.get_joined_profiles(self.raster_paths.values()):
            polygons = _compute_member_outlines(surface, projection)
            outlines.update(zip(surface.members, polygons, strict=True))
        footprints = {name: outlines[profile] for name, profile in self.profiles.items()}
        detections = reproject_frame(self.frame, projection.crs)
        geometries = detections.geometry.to_numpy()
        _check_detections_on_rasters(detections["image_path"], geometries, footprints)
        return detections.assign(_count_point=compute_count_points(geometries)), footprints

    def get_read_configs(self, names: Sequence[str]) -> list[ReadConfig]:
        """Return the read configurations of the named rasters, with adjacent tiles joined."""
        profiles = self.images.get_joined_profiles(self.raster_paths[name] for name in names)
        return [self.images.get_read_config(profile) for profile in profiles]

    def find_duplicates(
        self,
        detections: pd.DataFrame,
        read_configs: Sequence[ReadConfig],
        projection: MetricProjection,
    ) -> Array:
        """Return a mask of the detections in an area that an earlier raster also covers.

        Args:
            detections: Rows from `reproject`.
            read_configs: The rasters that are counted together, in order of precedence.
            projection: The projection of `detections`.
        """
        if len(read_configs) < 2:
            return np.zeros(len(detections), bool)
        index_by_profile = {
            member: index
            for index, config in enumerate(read_configs)
            for member in config.profile.members
        }
        index_by_name = {
            name: index_by_profile[profile]
            for name, profile in self.profiles.items()
            if profile in index_by_profile
        }
        raster_indices = detections["image_path"].map(index_by_name).fillna(-1).to_numpy(int)
        points = np.asarray(detections["_count_point"])
        return is_covered_by_earlier_raster(points, raster_indices, read_configs, projection)

    def select_counted_detections(
        self, read_configs: Sequence[ReadConfig], projection: MetricProjection, score_thresh: float
    ) -> gpd.GeoDataFrame:
        """Return the rows from `reproject` that reach `score_thresh` and are not duplicates."""
        detections, _ = self.reproject(projection)
        detections = filter_by_score(detections, score_thresh)
        is_duplicate = self.find_duplicates(detections, read_configs, projection)
        return detections[~is_duplicate].reset_index(drop=True)


def select_predicted_rasters(
    predictions: Predictions, located: LocatedPredictions, *, suggest_assume_imaged: bool
) -> dict[str, str]:
    """Return the resolved path of each predicted raster by name, in order of precedence.

    If the result does not list its images, the rasters that the user passed are included too.

    Args:
        predictions: The result.
        located: The result after `locate_rasters`.
        suggest_assume_imaged: Whether the error message offers `assume_imaged` as a remedy.

    Raises:
        InputError: A raster cannot be found, or none is known.
    """
    frame, paths, images = located
    has_image_list = predictions.metadata.images is not None
    has_image_names = any(paths.values())
    raster_paths = dict(paths) if has_image_names else {}
    if not (has_image_names and has_image_list):
        resolved_paths = set(paths.values())
        raster_paths |= {
            path: path for path in images.explicit_sources if path not in resolved_paths
        }

    missing_names = [name for name, path in raster_paths.items() if not images.has_image(path)]
    if missing_names or not raster_paths:
        description = format_image_names(missing_names) if missing_names else "rasters"
        remedy = "Pass the rasters as image (--image)"
        if suggest_assume_imaged:
            remedy += ", or if they covered every plot, set assume_imaged=true"
        raise InputError(
            f"The area that was imaged is unknown without the {description}. {remedy}."
        )
    if has_image_names and not has_image_list and not images.single_image:
        logger.warning(
            "The result does not record what was predicted, so that is taken to be all of the %s. "
            "Otherwise pass exactly those rasters as image, with any where nothing was found.",
            format_image_names(list(raster_paths)),
        )
    if not has_image_list:
        # Joined tiles list shared objects under the first tile, and directories are read sorted.
        raster_paths = dict(sorted(raster_paths.items(), key=lambda item: Path(item[0])))
    # An overlap is counted from the first raster, so rasters whose rows were filtered out go last.
    emptied_names = set(predictions.metadata.find_emptied_images(frame))
    return dict(sorted(raster_paths.items(), key=lambda item: item[0] in emptied_names))


def to_map_frame(
    located: LocatedPredictions, raster_paths: dict[str, str]
) -> tuple[gpd.GeoDataFrame, dict[str, str]]:
    """Return the detections in map coordinates, and the entries of `raster_paths` that have a CRS.

    Rasters without a CRS are dropped together with their rows, with a warning.

    Raises:
        InputError: No raster has a CRS, or rows in pixel coordinates name no image.
    """
    frame, paths, images = located
    georeferenced_paths = {
        name: path
        for name, path in raster_paths.items()
        if images.get_profile(path).crs is not None
    }
    dropped_names = [name for name in raster_paths if name not in georeferenced_paths]
    if not georeferenced_paths:
        raise InputError(
            f"Plots and cells need a CRS, and there is none in the "
            f"{format_image_names(dropped_names)}. If they have map coordinates, set image_crs."
        )
    if dropped_names:
        logger.warning("Left out, having no CRS: the %s.", format_image_names(dropped_names))
        frame = frame[~frame["image_path"].isin(dropped_names)]

    raster_crs = images.get_profile(next(iter(georeferenced_paths.values()))).crs
    frame_crs = get_crs_wkt(frame)
    if frame_crs and raster_crs and is_local_crs(frame_crs) and not is_local_crs(raster_crs):
        # `image_crs` has identified the local grid as a real CRS.
        frame = frame.set_crs(raster_crs, allow_override=True)
    elif frame_crs is None:
        if len(frame) and not any(paths.values()):
            raise InputError(
                "The result is in pixels and names no image. Pass its one raster as image."
            )
        pixel_frame = to_pixel_frame(located._replace(frame=frame.reset_index(drop=True)))
        geometries = np.array(pixel_frame.geometry.to_numpy())
        for path, rows in pixel_frame.groupby("image_path").indices.items():
            profile = images.get_profile(path)
            geometries[rows] = transform_to_map(geometries[rows], profile, raster_crs)
        frame = frame.iloc[pixel_frame.index].set_geometry(list(geometries), crs=raster_crs)
    return frame, georeferenced_paths


def _compute_member_outlines(
    surface: RasterProfile, projection: MetricProjection
) -> list[shapely.Geometry]:
    """Return each member's part of `surface.partition`, in `projection.crs`.

    The grid of the surface has none of the slivers that rounding leaves between the members' grids.
    """
    parts: list[list[RasterProfile]] = [[] for _ in surface.members]
    for xmin, ymin, xmax, ymax, index in np.column_stack(surface.partition).tolist():
        transform = surface.transform @ Affine.translation(xmin, ymin)
        parts[index].append(
            replace(surface, width=xmax - xmin, height=ymax - ymin, transform=transform)
        )
    polygon_sets = map(projection.compute_footprints, parts)
    return [items[0] if len(items) == 1 else shapely.union_all(items) for items in polygon_sets]


def _drop_rows_outside_aoi(frame: gpd.GeoDataFrame, aoi: AreaOfInterest) -> gpd.GeoDataFrame:
    """Drop the rows outside `aoi`, because a density's denominator excludes that area."""
    shapely.prepare(aoi.geometry)
    is_outside = shapely.disjoint(aoi.geometry, shapely.envelope(frame.geometry.to_numpy()))
    if is_outside.any():
        logger.warning(
            "%d objects lie outside the recorded area of interest, and are left out. If the file "
            "was replaced, delete its %s.",
            is_outside.sum(),
            SIDECAR_SUFFIX,
        )
    return frame[~is_outside]


def _check_detections_on_rasters(
    names: pd.Series, geometries: Array, footprints: Mapping[str, shapely.Geometry]
) -> None:
    """Reject a raster that has the name of a predicted raster but covers a different area."""
    for name, rows in names.groupby(names).indices.items():
        if name in footprints and not shapely.intersects(footprints[name], geometries[rows]).any():
            raise InputError(
                f"None of the {len(rows):,} objects of {name} lies on the raster that was found "
                "under that name. Pass the raster that was predicted as image (--image)."
            )
